"""The five likeliest next tokens. Usage: python samples/next_token.py BUNDLE"""

import sys

import numpy as np

import moeedge

model = moeedge.load(sys.argv[1])
logits = model.logits(model.tokenizer.encode("The longest river in Africa is the").ids)[-1]
weights = np.exp(logits - logits.max())
for token in np.argsort(-weights)[:5]:
    print(f"{weights[token] / weights.sum():6.1%}  {model.tokenizer.decode([token])!r}")
