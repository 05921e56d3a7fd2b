"""Small models with random weights. Each entry gives a module and a function that makes its arguments."""

import torch
import transformers as hf
from torch import nn

VOCABULARY = 64
TEXT = {"vocab_size": VOCABULARY, "max_position_embeddings": 32}
LAYERS = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 48}
DECODER = TEXT | LAYERS | {"num_key_value_heads": 1, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
SEQ2SEQ = {
    "d_model": 32,
    "encoder_layers": 1,
    "decoder_layers": 1,
    "encoder_ffn_dim": 48,
    "decoder_ffn_dim": 48,
}
SEQ2SEQ |= {"encoder_attention_heads": 2, "decoder_attention_heads": 2}
VIT = LAYERS | {"image_size": 16, "patch_size": 4}


def tokens(batch=2, length=7):
    """Token ids, and a mask that pads the end of the last row."""
    mask = torch.ones(batch, length, dtype=torch.int64)
    mask[-1, int(torch.randint(1, length + 1, ())) :] = 0
    return {"input_ids": torch.randint(3, VOCABULARY, (batch, length)), "attention_mask": mask}


def translation():
    return tokens() | {"decoder_input_ids": torch.randint(3, VOCABULARY, (2, 5))}


def pixels(side=16):
    return lambda: {"pixel_values": torch.randn(2, 3, side, side)}


def library(model, make_inputs=tokens, **config):
    def build():
        cls = getattr(hf, model)
        return cls(cls.config_class(**config)), make_inputs

    return build


def layer(make, **shapes):
    return lambda: (make(), lambda: {name: torch.randn(shape) for name, shape in shapes.items()})


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.GroupNorm(2, 8), nn.SiLU(inplace=True))
        self.middle = nn.Sequential(nn.MaxPool2d(2), nn.Conv2d(8, 8, 3, padding="same"), nn.InstanceNorm2d(8))
        self.learned, self.plain = (
            nn.ConvTranspose2d(8, 4, 2, stride=2),
            nn.Upsample(scale_factor=2, mode="bilinear"),
        )
        self.head = nn.Conv2d(20, 2, 1)

    def forward(self, x):
        skip = self.down(x)
        low = self.middle(skip)
        return self.head(torch.cat([skip, self.learned(low), self.plain(low)], 1))


REQUIRED = {
    "bert": library("BertModel", **TEXT, **LAYERS),
    "gpt2": library(
        "GPT2LMHeadModel", **TEXT, n_embd=32, n_layer=1, n_head=2, bos_token_id=1, eos_token_id=2
    ),
    "llama": library("LlamaForCausalLM", **DECODER),
    "vit": library("ViTModel", pixels(), **VIT),
    "resnet": library(
        "ResNetForImageClassification", pixels(32), embedding_size=8, hidden_sizes=[16, 32], depths=[1, 1]
    ),
}

OTHERS = {
    "albert": library("AlbertModel", **TEXT, **LAYERS, embedding_size=16),
    "bart": library("BartModel", translation, **TEXT, **SEQ2SEQ),
    "bloom": library("BloomModel", vocab_size=VOCABULARY, hidden_size=32, n_layer=1, n_head=2),
    "clip": library(
        "CLIPModel",
        lambda: tokens() | pixels()(),
        text_config=TEXT | LAYERS | {"bos_token_id": 1, "eos_token_id": 2},
        vision_config=VIT,
        projection_dim=16,
    ),
    "convnext": library("ConvNextModel", pixels(32), num_stages=2, hidden_sizes=[8, 16], depths=[1, 1]),
    "deberta": library(
        "DebertaV2Model",
        **TEXT,
        **LAYERS,
        relative_attention=True,
        pos_att_type=["p2c", "c2p"],
        position_buckets=8,
    ),
    "dinov2": library("Dinov2Model", pixels(24), **VIT),
    "distilbert": library("DistilBertModel", **TEXT, dim=32, n_layers=1, n_heads=2, hidden_dim=48),
    "gemma2": library("Gemma2ForCausalLM", **DECODER, head_dim=16, sliding_window=4),
    "gpt_neox": library("GPTNeoXForCausalLM", **TEXT, **LAYERS),
    "mistral": library("MistralForCausalLM", **DECODER, sliding_window=4),
    "mixtral": library("MixtralForCausalLM", **DECODER, num_local_experts=4, initializer_range=0.2),
    "mobilenet_v2": library("MobileNetV2Model", pixels(32), depth_multiplier=0.1, initializer_range=0.3),
    "mpnet": library("MPNetModel", **TEXT, **LAYERS),
    "opt": library("OPTModel", **TEXT, **LAYERS, ffn_dim=48, word_embed_proj_dim=32),
    "phi": library("PhiForCausalLM", **DECODER),
    "qwen2": library("Qwen2ForCausalLM", **DECODER),
    "roberta": library("RobertaModel", **TEXT, **LAYERS),
    "swin": library(
        "SwinModel", pixels(32), image_size=32, embed_dim=8, depths=[2, 1], num_heads=[1, 2], window_size=4
    ),
    "t5": library(
        "T5Model", translation, vocab_size=VOCABULARY, d_model=32, d_kv=16, d_ff=48, num_layers=1, num_heads=2
    ),
    "wav2vec2": library(
        "Wav2Vec2Model",
        lambda: {"input_values": torch.randn(2, 80)},
        **LAYERS,
        conv_dim=[8, 8],
        conv_kernel=[4, 3],
        conv_stride=[2, 2],
        num_conv_pos_embeddings=4,
        num_conv_pos_embedding_groups=2,
    ),
    "whisper": library(
        "WhisperModel",
        lambda: {"input_features": torch.randn(2, 8, 20), "decoder_input_ids": tokens()["input_ids"]},
        **SEQ2SEQ,
        vocab_size=VOCABULARY,
        num_mel_bins=8,
        max_source_positions=10,
        pad_token_id=0,
        bos_token_id=1,
        eos_token_id=2,
        decoder_start_token_id=1,
    ),
    "xlm": library("XLMModel", **TEXT, emb_dim=32, n_layers=1, n_heads=2),
    "transformer": layer(
        lambda: nn.Transformer(16, 2, 1, 1, 24, batch_first=True), src=(2, 5, 16), tgt=(2, 3, 16)
    ),
    "multihead": layer(
        lambda: nn.MultiheadAttention(16, 2), query=(5, 2, 16), key=(4, 2, 16), value=(4, 2, 16)
    ),
    "lstm": layer(lambda: nn.LSTM(6, 8, bidirectional=True), input=(3, 2, 6)),
    "projected_lstm": layer(
        lambda: nn.LSTM(6, 8, 2, bias=False, batch_first=True, proj_size=4), input=(2, 3, 6)
    ),
    "gru": layer(lambda: nn.GRU(6, 8, 2, batch_first=True), input=(2, 3, 6)),
    "unet": layer(UNet, x=(1, 3, 8, 8)),
}


def build(name):
    module, make_inputs = (REQUIRED | OTHERS)[name]()
    for each in module.modules():
        if isinstance(each, nn.BatchNorm2d):  # Fresh statistics would make it the identity.
            each.running_mean.normal_(std=0.1)
            each.running_var.uniform_(0.5, 1.5)
    return module.eval(), make_inputs
