"""Autoencoders: squeeze an image through a narrow code, and draw it again."""

from typing import Literal

import torch
import torch.nn.functional as F
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor, nn

from untaught.core import Backbones, Batch, Data, ImageDecoder, Loss, Method, Optimizer, Recipe, Settings, Step, View


class Autoencoder(Method):
    """The plain autoencoder (LeCun, 1987): draws the image again from a narrow code."""

    class Config(Settings):
        code: PositiveInt = 256
        decoder_width: PositiveInt = 256

    family = "generative and pretext"
    separable, any_size = True, False
    recipe = Recipe(
        epochs=100,
        optimizer=Optimizer(name="adamw", lr=1e-3, lr_scaling="none", warmup_epochs=1),
        small={
            "backbone": "resnet18",
            "batch_size": 64,
            "optimizer": {"lr": 3e-3},
            "method": {"code": 128, "decoder_width": 64},
            "views": {"crop": (0.8, 1)},
        },
    )
    views = (View(crop=(0.2, 1)),)

    def __init__(self, config: Config, backbone: Backbones, data: Data) -> None:
        super().__init__(config, backbone, data)
        self.backbone = backbone(batch_norm=not self.double_backward)
        self.bottleneck = nn.Linear(self.backbone.width, config.code)
        self.decoder = ImageDecoder(config.code, config.decoder_width, data.channels, data.image_size)

    def error(self, code: Tensor, x: Tensor) -> Tensor:
        return (self.decoder(code) - x).square().sum((1, 2, 3))

    def embed(self, batch: Batch, step: Step) -> dict[str, Tensor]:
        (x,) = batch.views
        return {"error": self.error(self.bottleneck(self.backbone(x)), x)}

    def loss(self, out: dict[str, Tensor], step: Step) -> Loss:
        terms = {name: term.mean() for name, term in out.items()}
        return Loss(torch.stack(list(terms.values())).sum(), metrics=terms)


class Denoising(Autoencoder):
    """The denoising autoencoder (Vincent et al., 2008): draws the clean image from a corrupted one."""

    class Config(Autoencoder.Config):
        corruption: Literal["gaussian", "masking", "salt-and-pepper"] = "gaussian"
        strength: float = Field(0.5, ge=0, le=1)  # the noise's deviation against the input's, or the share spoilt

    def corrupt(self, x: Tensor, batch: Batch) -> Tensor:
        strength, every = self.config.strength, tuple(range(1, x.ndim))
        if self.config.corruption == "gaussian":
            return x + strength * x.std(every, keepdim=True) * batch.normal("noise", *x.shape[1:]).to(x.dtype)
        draw = batch.uniform("noise", *x.shape[1:])
        if self.config.corruption == "masking":
            return x * (draw >= strength)
        extreme = torch.where(draw < strength / 2, x.amin(every, keepdim=True), x.amax(every, keepdim=True))
        return torch.where(draw < strength, extreme, x)

    def embed(self, batch: Batch, step: Step) -> dict[str, Tensor]:
        (x,) = batch.views
        return {"error": self.error(self.bottleneck(self.backbone(self.corrupt(x, batch))), x)}


class Contractive(Autoencoder):
    """The contractive autoencoder (Rifai et al., 2011): its code must also move little when the image does."""

    class Config(Autoencoder.Config):
        contraction: NonNegativeFloat = 0.1

    double_backward = True

    def embed(self, batch: Batch, step: Step) -> dict[str, Tensor]:
        x = batch.views[0].detach().requires_grad_()
        # A deep encoder cannot share the decoder's weights, so a fixed length keeps the code from just shrinking.
        code = F.layer_norm(self.bottleneck(self.backbone(x)).float(), [self.config.code])
        # ‖vᵀJ‖² with a normal v estimates ‖J‖² without bias.
        (pull,) = torch.autograd.grad(code, x, batch.normal("v", self.config.code), create_graph=True)
        penalty = self.config.contraction * pull.square().sum((1, 2, 3))
        return {"error": self.error(code, x.detach()), "contraction": penalty}


class VAE(Autoencoder):
    """The variational autoencoder (Kingma and Welling, 2013): its codes are distributions, near a standard normal."""

    class Config(Autoencoder.Config):
        pixel_std: PositiveFloat = 0.5  # of the Gaussian likelihood, in normalised units

    recipe = Autoencoder.recipe.but({"small": {"method": {"code": 256, "pixel_std": 0.05}}})

    def __init__(self, config: Config, backbone: Backbones, data: Data) -> None:
        super().__init__(config, backbone, data)
        self.log_variance = nn.Linear(self.backbone.width, config.code)

    def embed(self, batch: Batch, step: Step) -> dict[str, Tensor]:
        """Both terms are sums over an image, as in equation 10; the likelihood's constant is left out."""
        (x,) = batch.views
        features = self.backbone(x)
        mean, log_variance = self.bottleneck(features).float(), self.log_variance(features).float()
        z = mean + (log_variance / 2).exp() * batch.normal("epsilon", self.config.code)
        divergence = (mean.square() + log_variance.exp() - 1 - log_variance).sum(1) / 2
        return {"error": self.error(z, x) / (2 * self.config.pixel_std**2), "divergence": divergence}

    def encoder(self) -> nn.Module:
        return nn.Sequential(self.backbone, self.bottleneck)
