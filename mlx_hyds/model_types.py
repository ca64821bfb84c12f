"""The `model_type`s of config.json that mlx_hyds runs. A new model is registered here alone.

The hook reads this in every program that imports mlx-lm, so it names modules and imports none.
"""

# For each type, the module whose `ARCHITECTURE` is its `models.architecture.Architecture`.
MODEL_TYPES = {
    "deepseek_v4": "mlx_hyds.models.deepseek_v4.architecture",
    "hy_v4": "mlx_hyds.models.hy_v4.architecture",
    "hy_v4_vl": "mlx_hyds.models.hy_v4.final",
}

# Other architectures that users mistake for ours. An error says what each one is.
LOOKALIKES = {
    "deepseek_v41": "DeepSeek-V4.1",
    "deepseek_v41_text": "DeepSeek-V4.1",
    "hy_v4_flash": "Hy4-flash",
}
# The lookalikes for which stock mlx-lm raises that error too, until it has a model of its own.
REFUSED_IN_MLX_LM = ("hy_v4_flash",)
