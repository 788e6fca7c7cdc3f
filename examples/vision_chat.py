"""Ask a vision model about a picture, and draw several answers as a GRPO rollout would.

python examples/vision_chat.py [IMAGE] [QUESTION]
"""

import sys

from PIL import Image, ImageDraw

from jaxserve import LLM, SamplingParams


def red_circle() -> Image.Image:
    image = Image.new("RGB", (400, 300), "white")
    ImageDraw.Draw(image).ellipse((100, 50, 300, 250), fill="red")
    return image


image = sys.argv[1] if len(sys.argv) > 1 else red_circle()
question = sys.argv[2] if len(sys.argv) > 2 else "What is in this picture?"
content = [{"type": "image", "image": image}, {"type": "text", "text": question}]

# One tile of 512 pixels is quick on a CPU. Without this option a picture becomes up to 17.
one_tile = {"size": {"longest_edge": 512}}
with LLM("HuggingFaceTB/SmolVLM-256M-Instruct", mm_processor_kwargs=one_tile) as llm:
    params = SamplingParams(n=4, temperature=0.7, max_tokens=40)
    (output,) = llm.chat([{"role": "user", "content": content}], params)

for sample in output.outputs:
    print("-", sample.text.strip())
