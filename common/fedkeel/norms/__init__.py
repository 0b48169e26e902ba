"""The norms. Each loads without torch, so that the server can use its arithmetic."""

from fedkeel.norms.base import Norm
from fedkeel.norms.bn import Bn
from fedkeel.norms.gn import Gn, Ln
from fedkeel.norms.hbn import Hbn

NORMS: dict[str, type[Norm]] = {"hbn": Hbn, "bn": Bn, "gn": Gn, "ln": Ln}
