"""Fine-tuning a pretrained ResNet. Needs `pip install timm`.

    fedkeel run examples/finetune/federation.toml --set simulation.data=IMAGES --out runs/finetune

Only the last stage and the head are trained. The rest is frozen, so no round sends it.
"""

import timm
from torch import nn

import fedkeel


def model(setup: fedkeel.Setup) -> nn.Module:
    net = timm.create_model(
        "resnet18.a1_in1k", pretrained=setup.settings["pretrained"], num_classes=len(setup.classes)
    )
    net.requires_grad_(False)
    net.layer4.requires_grad_(True)
    net.fc.requires_grad_(True)
    return net


app = fedkeel.App(model=model)
