"""Two turns of a chat, streamed. Usage: python samples/chat.py BUNDLE"""

import sys

import moeedge

model = moeedge.load(sys.argv[1])
messages = []
for question in ["Name three rivers.", "Which of them is the longest?"]:
    messages.append({"role": "user", "content": question})
    generation = model.chat(messages, max_tokens=100, temperature=0.7, top_p=0.9, seed=1)
    answer = ""
    for token in generation:
        print(token.text, end="", flush=True)
        answer += token.text
    messages.append({"role": "assistant", "content": answer})
    print(f"\n[Stopped by: {generation.stop_reason}]")
