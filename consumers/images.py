"""Text encodings of the images in a tool result."""

import base64

from seamkit.capabilities.tools import Image


def encode_base64(image: Image) -> str:
    return base64.b64encode(image.data).decode()


def encode_data_url(image: Image) -> str:
    return f"data:{image.media_type};base64,{encode_base64(image)}"
