"""Compiles a pretrained classifier, classifies a photograph, and compares the answer with PyTorch's."""

import skimage.data
import timm
import torch
from PIL import Image

import trtcore

MODEL = "resnet18.a1_in1k"


def load_model() -> torch.nn.Module:
    try:
        return timm.create_model(MODEL, pretrained=True)
    except Exception as error:  # each hub client has errors of its own
        print(f"timm/{MODEL} cannot be downloaded ({type(error).__name__}); is there no network?")
        print("Using seeded weights instead, so the labels below mean nothing.\n")
        torch.manual_seed(0)
        return timm.create_model(MODEL)


@torch.no_grad()
def main() -> None:
    model = load_model().eval()
    prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    # Chelsea the cat, by Stefan van der Walt (CC0), comes with scikit-image.
    photograph = prepare(Image.fromarray(skimage.data.chelsea())).unsqueeze(0)

    fast = trtcore.compile(model, photograph)
    logits = fast(photograph.to(fast.device)).cpu()

    print(fast.report, end="\n\n")
    labels = timm.data.ImageNetInfo()
    for probability, index in zip(*logits[0].softmax(0).topk(3), strict=True):
        print(f"{probability:6.1%}  {labels.index_to_description(int(index))}")
    expected = model(photograph)
    print(f"\nRelative L2 error against PyTorch: {(logits - expected).norm() / expected.norm():.1e}")
    print(f"The same top class as PyTorch: {bool(logits.argmax() == expected.argmax())}")


if __name__ == "__main__":
    main()
