"""A streamed tool loop on the Responses API of `moeedge serve BUNDLE`. Usage: python tool_loop.py [URL]"""

import json
import sys
from typing import Any

import openai
import pydantic


class City(pydantic.BaseModel):
    city: str


def get_weather(city: str) -> str:
    return f"It is 17 degrees below zero in {city}, with snow."


client = openai.OpenAI(base_url=sys.argv[1] if sys.argv[1:] else "http://127.0.0.1:8000/v1", api_key="none")
[model] = client.models.list()
tool = openai.pydantic_function_tool(City, name="get_weather", description="Gives the weather in a city.")
items: list[Any] = [{"role": "user", "content": "What is the weather in Oslo?"}]

for _ in range(5):  # A model may keep calling, so the loop has a limit.
    with client.responses.stream(model=model.id, input=items, tools=[tool], temperature=0) as stream:
        for event in stream:
            if event.type == "response.output_text.delta":
                print(event.delta, end="", flush=True)
        output = stream.get_final_response().output
    calls = [item for item in output if item.type == "function_call"]
    if not calls:
        break
    items += output  # The server stores nothing, so each request carries the whole conversation.
    for call in calls:
        print(f"[{call.name} {call.arguments}]")
        result = get_weather(**json.loads(call.arguments))
        items.append({"type": "function_call_output", "call_id": call.call_id, "output": result})
print()
