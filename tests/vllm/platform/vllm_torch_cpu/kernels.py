"""The kernels that vLLM's CPU worker needs for a plain decoder, and to check greedy guesses."""

import itertools

import torch
import torch.nn.functional as F


def kernel(fn):
    setattr(torch.ops._C, fn.__name__, fn)
    return fn


@kernel
def init_cpu_memory_env(nodes):
    pass


@kernel
def get_scheduler_metadata(*args):
    return None


def slot_mapping(_n, _max, starts, positions, block_table, _stride, slots, block_size, *args):
    rows = torch.repeat_interleave(starts.diff().long())
    pos = positions[: len(rows)]
    slots[: len(rows)] = block_table[rows, pos // block_size] * block_size + pos % block_size


@kernel
def cpu_attn_reshape_and_cache(key, value, k_cache, v_cache, slots, *args):
    size = k_cache.shape[2]  # [blocks, kv heads, block size, head size]
    block, offset = slots // size, slots % size
    k_cache[block, :, offset] = key[: len(slots)]
    v_cache[block, :, offset] = value[: len(slots)]


@kernel
def cpu_attention_with_kv_cache(
    query,
    k_cache,
    v_cache,
    out,
    starts,
    seq_lens,
    scale,
    causal,
    alibi,
    window,
    block_table,
    softcap,
    _meta,
    sinks,
    *args,
):
    if not causal or alibi is not None or window != -1 or softcap or sinks is not None:
        raise NotImplementedError("only plain causal attention")
    size, starts = k_cache.shape[2], starts.tolist()
    for i, n in enumerate(seq_lens.tolist()):
        a, b = starts[i], starts[i + 1]
        blocks = block_table[i, : -(-n // size)]
        k, v = (c[blocks].transpose(0, 1).flatten(1, 2)[None, :, :n] for c in (k_cache, v_cache))
        mask = None if b - a == 1 else torch.ones(b - a, n, dtype=torch.bool).tril(n - (b - a))
        out[a:b] = F.scaled_dot_product_attention(
            query[a:b].transpose(0, 1)[None], k, v, mask, scale=scale, enable_gqa=True
        )[0].transpose(0, 1)


@kernel
def greedy_argmax(logits):
    return logits.argmax(-1).view(-1)


@kernel
def fused_gumbel_argmax(logits, seeds):
    noise = torch.empty_like(logits)
    for row, seed in zip(noise, seeds.tolist(), strict=True):
        row.exponential_(generator=torch.Generator().manual_seed(seed))
    return (logits - noise.clamp_min_(1e-30).log_()).argmax(-1)


@kernel
def rejection_greedy_sample_kernel_impl(out, ends, guesses, likeliest, after_last, is_greedy, _max_guesses):
    assert is_greedy is None  # which says that every request is
    for row, (start, end) in enumerate(itertools.pairwise([0, *ends.tolist()])):
        right = int((guesses[start:end] == likeliest[start:end]).cumprod(0).sum())
        out[row, : right + 1] = torch.cat([likeliest[start:end], after_last[row].view(1)])[: right + 1]
