"""The shortest use of zoo: python scripts/generate.py MODEL PROMPT [IMAGE ...]"""

import sys

import zoo

if len(sys.argv) < 3:
    sys.exit(__doc__)
name, prompt, *images = sys.argv[1:]

try:
    for piece in zoo.load(name).stream(prompt, images=images):
        print(piece.reasoning, end="", file=sys.stderr, flush=True)
        print(piece.text, end="", flush=True)
    print()
except zoo.ZooError as error:
    sys.exit(f"Error: {error}")
