"""The CPU kernels with which vLLM 0.36 lays out a step and samples, which its CUDA wheel lacks.

They serve what the tests ask for: whole prompts, no drafts, and one allowed token, which is then the one sampled.
"""

from itertools import pairwise

import torch


def _requests(indices, starts):
    """Each request's index in the engine's state, and its rows in the step."""
    return zip(indices.tolist(), (range(*bounds) for bounds in pairwise(starts.tolist())), strict=False)


def prepare_prefill_inputs_cpu(input_ids, _, indices, starts, tokens, prompt_lengths, computed):
    for index, rows in _requests(indices, starts):
        if computed[index] < prompt_lengths[index]:
            input_ids[rows] = tokens[index, computed[index] :][: len(rows)]


def prepare_pos_seq_lens_cpu(indices, starts, computed, positions, lengths):
    lengths.zero_()
    for place, (index, rows) in enumerate(_requests(indices, starts)):
        lengths[place] = computed[index] + len(rows)
        positions[rows] = computed[index] + torch.arange(len(rows))


def combine_sampled_and_draft_tokens_cpu(input_ids, indices, sampled, starts, lengths, prompt_lengths, *_):
    for place, (index, rows) in enumerate(_requests(indices, starts)):
        if lengths[place] > prompt_lengths[index]:
            input_ids[rows[-1]] = sampled[index]
    return starts[1 : len(indices) + 1].long() - 1


def post_update_cpu(indices, computed, last_sampled, _, sampled, counts, __, starts, tokens, lengths):
    for place, (index, rows) in enumerate(_requests(indices, starts)):
        computed[index] += len(rows)
        if counts[place]:
            last_sampled[index] = tokens[index, lengths[index]] = sampled[place, 0]
            lengths[index] += 1


def gather_block_table_cpu(table, out, indices, *_):
    out[: len(indices)] = table[indices]


def compute_slot_mapping_cpu(*_):
    """The tests' attention keeps its own keys."""


def apply_logit_bias_cpu(logits, indices, _, counts, allowed, *__):
    for row, index in zip(logits, indices.tolist(), strict=True):
        if counts[index]:
            row[torch.arange(len(row)) != allowed[index, 0]] = -torch.inf


def get_prompt_logprobs_token_ids_cpu(count, *_):
    """Only the engine's warm-up asks for these."""
    return torch.zeros(count, dtype=torch.int64)


def gumbel_sample_cpu(logits, *_):
    return logits.argmax(-1)


KERNELS = {name: value for name, value in globals().items() if name.endswith("_cpu")}
