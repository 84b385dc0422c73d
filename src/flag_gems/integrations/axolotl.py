"""For Axolotl's config: `plugins: [flag_gems.integrations.axolotl.FlagGemsPlugin]`."""

from __future__ import annotations

from typing import Any

from axolotl.integrations.base import BasePlugin
from torch import nn

from flag_gems.integrations.loading import apply_before_placement


class FlagGemsPlugin(BasePlugin):
    def post_model_load(self, cfg: Any, model: nn.Module) -> None:
        """By now the model has its adapters and Axolotl's own patches."""
        apply_before_placement(model)
