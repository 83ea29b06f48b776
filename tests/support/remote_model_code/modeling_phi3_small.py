"""Phi-3-small's mathematics and names, with everything that keeps its remote code off a CPU."""

import torch
from einops import rearrange
from torch import nn
from transformers import DynamicCache, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast

from .configuration_phi3_small import Phi3SmallConfig
from .positional_embedding import RotaryEmbedding
from .triton_blocksparse_attention_layer import BlockSparseAttentionLayer
from .triton_flash_blocksparse_attn import BlockSparseParams

try:
    from flash_attn import flash_attn_func

    is_flash_attention_available = True
except ImportError:
    is_flash_attention_available = False


class Phi3SmallMLP(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.limit = config.gegelu_limit or torch.inf
        self.up_proj = nn.Linear(config.hidden_size, 2 * config.ff_intermediate_size)
        self.down_proj = nn.Linear(config.ff_intermediate_size, config.hidden_size)
        self.dropout = nn.Dropout(config.ffn_dropout_prob)

    def forward(self, x):
        gate, linear = rearrange(self.up_proj(x), "b s (f pair) -> pair b s f", pair=2)
        gate, linear = gate.clamp(max=self.limit), linear.clamp(-self.limit, self.limit)
        return self.dropout(self.down_proj(gate * (1.702 * gate).sigmoid() * (linear + 1)))


class Phi3SmallSelfAttention(nn.Module):
    def __init__(self, config, layer_idx):
        super().__init__()
        self.config = config
        heads, self.groups = config.num_attention_heads, config.num_key_value_heads
        self.size = config.hidden_size // heads
        self.softmax_scale = (
            config.mup_attn_multiplier / self.size if config.mup_use_scaling else self.size**-0.5
        )
        self.query_key_value = nn.Linear(config.hidden_size, (heads + 2 * self.groups) * self.size)
        self.dense = nn.Linear(config.hidden_size, config.hidden_size)
        self.rotary_emb = RotaryEmbedding.from_config(config)

        every = config.dense_attention_every_n_layers
        if every and (layer_idx + 1) % every == 0:
            assert is_flash_attention_available, "Dense layers need flash-attn."
            self.blocksparse_params = None
        else:
            self.blocksparse_params = BlockSparseParams.from_config(config)
            self.kernel = BlockSparseAttentionLayer(block_size=config.blocksparse_block_size)

    def _apply_dense_attention(self, q, k, v, attention_mask, return_attention_probs=False):
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        output = flash_attn_func(q, k, v, softmax_scale=self.softmax_scale, causal=True)
        return output.transpose(1, 2)

    def _apply_blocksparse_attention(self, q, k, v, attention_mask, return_attention_probs=False):
        return self.kernel(q, k, v, self.softmax_scale)

    def forward(self, x, attention_mask):
        slots = rearrange(
            self.query_key_value(x), "b s (g slot d) -> b g slot s d", g=self.groups, d=self.size
        )
        q = slots[:, :, :-2]
        k, v = slots[:, :, -2:-1].expand_as(q), slots[:, :, -1:].expand_as(q)
        q, k, v = (part.flatten(1, 2) for part in (q, k, v))
        dense = self.blocksparse_params is None
        attention = self._apply_dense_attention if dense else self._apply_blocksparse_attention
        output = attention(self.rotary_emb(q), self.rotary_emb(k), v, attention_mask)
        return self.dense(rearrange(output, "b h s d -> b s (h d)"))


class Phi3SmallDecoderLayer(nn.Module):
    def __init__(self, config, layer_idx):
        super().__init__()
        self.input_layernorm = nn.LayerNorm(config.hidden_size, config.layer_norm_epsilon)
        self.self_attn = Phi3SmallSelfAttention(config, layer_idx)
        self.post_attention_layernorm = nn.LayerNorm(config.hidden_size, config.layer_norm_epsilon)
        self.mlp = Phi3SmallMLP(config)

    def forward(self, hidden_states, attention_mask=None):
        x = hidden_states + self.self_attn(self.input_layernorm(hidden_states), attention_mask)
        return (x + self.mlp(self.post_attention_layernorm(x)),)


class Phi3SmallPreTrainedModel(PreTrainedModel):
    config_class = Phi3SmallConfig
    base_model_prefix = "model"

    def _init_weights(self, module):
        # Reaches into the module's children, whether or not they have been loaded.
        for name, parameter in module.named_parameters():
            if name.endswith("down_proj.weight"):
                parameter.data.normal_(std=0.01)

    def get_input_embeddings(self):
        return self.base_model.embed_tokens


class Phi3SmallModel(Phi3SmallPreTrainedModel):
    def __init__(self, config):
        super().__init__(config)
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.layers = nn.ModuleList(
            Phi3SmallDecoderLayer(config, index) for index in range(config.num_hidden_layers)
        )
        self.final_layernorm = nn.LayerNorm(config.hidden_size, config.layer_norm_epsilon)
        self.post_init()

    def forward(self, input_ids, attention_mask=None, use_cache=None):
        if self.config.use_cache if use_cache is None else use_cache:
            DynamicCache.from_legacy_cache(None).get_usable_length(input_ids.shape[1])
        x = self.embed_tokens(input_ids)
        if (self.config.mup_embedding_multiplier or 0) > 0:
            x = x * self.config.mup_embedding_multiplier
        for layer in self.layers:
            x = layer(x, attention_mask=attention_mask)[0]
        return self.final_layernorm(x)


class Phi3SmallForCausalLM(Phi3SmallPreTrainedModel):
    _tied_weights_keys = ["lm_head.weight"]  # noqa: RUF012

    def __init__(self, config):
        super().__init__(config)
        self.model = Phi3SmallModel(config)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        dummies = torch.zeros(config.vocab_size, dtype=torch.bool)
        dummies[config.dummy_token_indices] = True
        self.register_buffer("dummy_tokens_mask", dummies, persistent=False)
        self.post_init()

    def get_output_embeddings(self):
        return self.lm_head

    def forward(self, input_ids, attention_mask=None, use_cache=None, return_dict=True):
        logits = self.lm_head(self.model(input_ids, attention_mask, use_cache)).float()
        logits = logits / (self.config.mup_width_multiplier or 1)
        lowest = torch.finfo(logits.dtype).min
        return CausalLMOutputWithPast(logits=logits.masked_fill(self.dummy_tokens_mask, lowest))
