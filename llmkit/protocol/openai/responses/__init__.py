"""`/v1/responses`: OpenAI's Responses API, as a translation to and from the frontend's chat."""
