"""Streams an answer from `moeedge serve BUNDLE`. Usage: python openai_client.py [URL]"""

import sys

import openai

client = openai.OpenAI(base_url=sys.argv[1] if sys.argv[1:] else "http://127.0.0.1:8000/v1", api_key="none")
[model] = client.models.list()
for chunk in client.chat.completions.create(
    model=model.id,
    messages=[{"role": "user", "content": "Why is the sky blue?"}],
    max_tokens=100,
    stream=True,
):
    print(chunk.choices[0].delta.content or "", end="", flush=True)
print()
