"""Remote code in the style of transformers 4, with the traits that WebOrganizer's classifiers have."""

import torch
from transformers import PretrainedConfig, PreTrainedModel
from transformers.modeling_outputs import SequenceClassifierOutput


class PositionalConfig(PretrainedConfig):
    model_type = "positional"

    def __init__(self, vocab_size=400, use_memory_efficient_attention=False, **settings):
        super().__init__(**settings)
        self.vocab_size, self.use_memory_efficient_attention = vocab_size, use_memory_efficient_attention


class PositionalClassifier(PreTrainedModel):
    config_class = PositionalConfig

    def __init__(self, config):
        super().__init__(config)
        assert not config.use_memory_efficient_attention, "please install xformers"
        self.words = torch.nn.Embedding(config.vocab_size, 8)
        self.head = torch.nn.Linear(8, config.num_labels)
        self.register_buffer("position_ids", torch.arange(512), persistent=False)
        self.register_buffer("waves", torch.outer(torch.arange(512.0), torch.arange(8.0)).cos(), persistent=False)
        self.post_init()

    def _init_weights(self, module):
        if isinstance(module, torch.nn.Linear | torch.nn.Embedding):
            module.weight.data.normal_()

    def forward(self, input_ids, attention_mask):
        states = self.words(input_ids) * self.waves[self.position_ids[: input_ids.shape[1]]]
        bias = self.get_extended_attention_mask(attention_mask, input_ids.shape)[:, 0, 0]
        return SequenceClassifierOutput(logits=self.head((bias.softmax(-1)[:, :, None] * states).sum(1)))
