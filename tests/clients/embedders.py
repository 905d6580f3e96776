"""Embeds texts with each client library, set up as the manual says. It prints the vectors.

python embedders.py CLIENT BASE_URL
"""

import json
import sys

MODEL, KEY = "embedder", "secret"
TEXTS = ["The rain in Spain", "stays mainly in the plain.", "Why?"]


def openai_sdk(url):
    from openai import OpenAI

    reply = OpenAI(base_url=url, api_key=KEY).embeddings.create(model=MODEL, input=TEXTS)
    return [each.embedding for each in reply.data]


def langchain(url):
    from langchain_openai import OpenAIEmbeddings

    embeddings = OpenAIEmbeddings(
        model=MODEL, base_url=url, api_key=KEY, check_embedding_ctx_length=False
    )
    return [*embeddings.embed_documents(TEXTS[:-1]), embeddings.embed_query(TEXTS[-1])]


def llama_index(url):
    from llama_index.embeddings.openai_like import OpenAILikeEmbedding

    embedding = OpenAILikeEmbedding(model_name=MODEL, api_base=url, api_key=KEY)
    documents = embedding.get_text_embedding_batch(TEXTS[:-1])
    return [*documents, embedding.get_query_embedding(TEXTS[-1])]


EMBEDDERS = {"openai": openai_sdk, "langchain": langchain, "llama-index": llama_index}

if __name__ == "__main__":
    print(json.dumps(EMBEDDERS[sys.argv[1]](sys.argv[2])))
