"""RoPE and LongRoPE, kept in buffers that only the constructor fills."""

import math

import torch


class RotaryEmbedding(torch.nn.Module):
    def __init__(self, config):
        super().__init__()
        size = config.hidden_size // config.num_attention_heads
        self.context = config.max_position_embeddings
        self.scaling = config.rope_scaling
        frequencies = config.rope_embedding_base ** (-torch.arange(0, size, 2) / size)
        if self.scaling is None:
            self.register_buffer("inv_freq", frequencies)
            with torch.autocast(frequencies.device.type, enabled=False):
                positions = torch.arange(self.context) * config.rope_position_scale
                self.register_buffer("angles", positions[:, None] * frequencies, persistent=False)
        else:
            for regime in ("short", "long"):
                factors = torch.tensor(self.scaling[f"{regime}_factor"])
                self.register_buffer(regime + "_freq", frequencies / factors, persistent=False)

    @classmethod
    def from_config(cls, config):
        return cls(config)

    def forward(self, x):  # [B, heads, S, D]
        angles, gain = self._angles_and_gain(x.shape[2])
        first, second = x.chunk(2, dim=-1)
        turned = torch.complex(first, second) * torch.polar(torch.full_like(angles, gain), angles)
        return torch.cat([turned.real, turned.imag], dim=-1)

    def _angles_and_gain(self, length):
        if self.scaling is None:
            return self.angles[:length], 1.0
        original = self.scaling["original_max_position_embeddings"]
        if length <= original:
            regime, gain = "short", 1.0
        else:
            regime, gain = "long", math.sqrt(1 + math.log(self.context / original, original))
        stated = self.scaling.get(f"{regime}_mscale", -1)
        angles = torch.arange(length)[:, None] * getattr(self, regime + "_freq")
        return angles, stated if stated > 0 else gain
