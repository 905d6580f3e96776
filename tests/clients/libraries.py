"""A tool round trip with each client library, on its default settings. It prints the answer.

    python libraries.py CLIENT whole|streamed

It runs in an environment that has the libraries, which read the server's address and key from
their usual variables.
"""

import asyncio
import sys

MODEL, QUESTION = "agent", "What is the weather in Oslo?"


def weather(city: str) -> str:
    """Gives the weather in a city.

    Args:
        city: The city's name.
    """
    return "sunny-41" if city == "Oslo" else "unknown"


def openai_sdk(streamed):
    import json

    import openai
    import pydantic

    class Weather(pydantic.BaseModel):
        city: str

    client, tools = openai.OpenAI(), [openai.pydantic_function_tool(Weather, name="weather")]

    def ask(**fields):
        if not streamed:
            return client.responses.parse(model=MODEL, tools=tools, **fields)
        with client.responses.stream(model=MODEL, tools=tools, **fields) as stream:
            return stream.get_final_response()

    first = ask(input=QUESTION)
    call = first.output[-1]
    output = weather(**json.loads(call.arguments))
    result = {"type": "function_call_output", "call_id": call.call_id, "output": output}
    return ask(input=[result], previous_response_id=first.id).output_text


def anthropic_sdk(streamed):
    import anthropic

    runner = anthropic.Anthropic().beta.messages.tool_runner(
        model=MODEL,
        max_tokens=1024,
        tools=[anthropic.beta_tool(weather)],
        messages=[{"role": "user", "content": QUESTION}],
        stream=streamed,
    )
    return runner.until_done().content[-1].text


async def agents_sdk(streamed):
    from agents import Agent, Runner, function_tool

    agent = Agent(name="Helper", model=MODEL, instructions="Help.", tools=[function_tool(weather)])
    if not streamed:
        return (await Runner.run(agent, QUESTION)).final_output
    run = Runner.run_streamed(agent, QUESTION)
    async for _ in run.stream_events():
        pass
    return run.final_output


async def pydantic_ai(provider, streamed):
    from pydantic_ai import Agent

    agent = Agent(f"{provider}:{MODEL}", instructions="Help.", tools=[weather])
    if not streamed:
        return (await agent.run(QUESTION)).output
    async with agent.run_stream(QUESTION) as run:
        return await run.get_output()


def langchain(provider, streamed, **options):
    from langchain.agents import create_agent
    from langchain.chat_models import init_chat_model

    model = init_chat_model(MODEL, model_provider=provider, streaming=streamed, **options)
    state = create_agent(model, [weather]).invoke({"messages": [("user", QUESTION)]})
    return state["messages"][-1].text


CLIENTS = {
    "openai": openai_sdk,
    "anthropic": anthropic_sdk,
    "openai-agents": lambda streamed: asyncio.run(agents_sdk(streamed)),
    "pydantic-ai-openai": lambda streamed: asyncio.run(pydantic_ai("openai", streamed)),
    "pydantic-ai-anthropic": lambda streamed: asyncio.run(pydantic_ai("anthropic", streamed)),
    "langchain-chat": lambda streamed: langchain("openai", streamed),
    "langchain-responses": lambda streamed: langchain("openai", streamed, use_responses_api=True),
    "langchain-anthropic": lambda streamed: langchain("anthropic", streamed),
}

if __name__ == "__main__":
    print(CLIENTS[sys.argv[1]](sys.argv[2] == "streamed"))
