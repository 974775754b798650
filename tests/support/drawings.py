"""Pictures for a real model, and the model."""

from PIL import Image, ImageDraw

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


def circle(colour, size=(800, 600)):
    image = Image.new("RGB", size, "white")
    ImageDraw.Draw(image).circle((size[0] / 2, size[1] / 2), min(size) / 3, colour)
    return image


def sign(text, size=(800, 200), background="white"):
    image = Image.new("RGBA", size, background)
    ImageDraw.Draw(image).text((size[0] / 2, size[1] / 2), text, "black", anchor="mm", font_size=90)
    return image
