"""Controllers for the coefficient of the KL penalty."""

import math
from collections.abc import Mapping
from typing import Any

import replaystore as rs

_MAX_ERROR = 0.2


class ConstantKLController:
    """Keeps `model.kl_coef` at one value: `kl_coef`, or else the one that the model has."""

    def __init__(self, *, kl_coef: float | None = None, model: Any = None) -> None:
        coef = getattr(model, "kl_coef", None) if kl_coef is None else kl_coef
        if coef is None or not 0 <= coef < math.inf:
            raise rs.ConfigError(f"The KL coefficient is a number from 0 up, not {coef!r}.")
        self.model = model
        self._set(coef)

    def _set(self, coef: float) -> float:
        self.coef = float(coef)
        if self.model is not None:
            self.model.kl_coef = self.coef
        return self.coef

    def update(self, kl_values: Any = None) -> float:
        """Return the coefficient, and set it on the model."""
        return self._set(self.coef)

    def state_dict(self) -> dict[str, Any]:
        return {"coef": self.coef}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._set(state["coef"])


class AdaptiveKLController(ConstantKLController):
    """Moves the coefficient so that the KL divergence nears `target` within `horizon` samples."""

    def __init__(
        self, *, init_kl_coef: float, target: float, horizon: int, model: Any = None
    ) -> None:
        for name, value in {
            "init_kl_coef": init_kl_coef,
            "target": target,
            "horizon": horizon,
        }.items():
            if not 0 < value < math.inf:
                raise rs.ConfigError(f"{name} must be positive, not {value!r}.")
        super().__init__(kl_coef=init_kl_coef, model=model)
        self.target, self.horizon = target, horizon

    def update(self, kl_values: Any = None) -> float:
        """Take the KL divergence of each new sample (not its KL reward). Return the coefficient."""
        if kl_values is None:
            raise rs.ConfigError("update() needs the KL divergences since the last update.")
        values = [float(value) for value in kl_values]
        if not all(map(math.isfinite, values)):
            raise rs.ConfigError(
                "A KL divergence is NaN or infinite. The coefficient is unchanged."
            )
        if not values:
            return self._set(self.coef)
        error = sum(values) / len(values) / self.target - 1
        error = max(-_MAX_ERROR, min(_MAX_ERROR, error))
        # Uncapped, more than five horizons of samples at once would make the coefficient negative.
        return self._set(self.coef * (1 + error * min(1, len(values) / self.horizon)))
