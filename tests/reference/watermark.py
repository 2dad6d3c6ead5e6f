"""The watermarks' noise. `settings` holds the keywords of Watermark."""

import hashlib

import numpy as np

from reference.noise import gumbel, murmur, uniform

WORD = 2**32 - 1


def philox(counter, key):
    """Philox4x32-10 of four words, of which the first may be an array."""
    a, b, c, d = (np.asarray(word, np.uint64) for word in counter)
    shift, low = np.uint64(32), np.uint64(WORD)  # NumPy 1 makes a float of a uint64 and an int.
    for i in range(10):
        keys = np.uint64([(key + i * 0x9E3779B9) & WORD, ((key >> 32) + i * 0xBB67AE85) & WORD])
        x, y = a * np.uint64(0xD2511F53), c * np.uint64(0xCD9E8D57)
        a, b, c, d = (y >> shift) ^ b ^ keys[0], y & low, (x >> shift) ^ d ^ keys[1], x & low
    return a, b, c, d


def variates(settings, context, tokens):
    """Each token's u after a context."""
    key, words = settings["key"], [token & WORD for token in context]
    if settings.get("scheme") == "sglang":
        return uniform(key, murmur(words)[0], tokens)
    state = 0x574D4358, len(words), 0, 0
    words += [WORD - i % 4 for i in range(len(words), len(words) + -len(words) % 4)]
    for at in range(0, len(words), 4):
        state = philox([int(s) ^ w for s, w in zip(state, words[at:], strict=False)], key ^ at)
    tokens = np.array(tokens, ndmin=1)
    four = philox([tokens // 4, *state[:3]], key ^ int(state[3]) ^ (0x574D544B << 32))
    return (((np.choose(tokens % 4, four) >> 8) + 1) / (2**24 + 1)).astype(np.float32).astype(float)


def subkey(key, name):
    return int.from_bytes(hashlib.sha256(name + key.to_bytes(8, "big")).digest()[:8], "big")


def coin(first, second, context):
    """What chooses between SGLang's two keys."""
    hashed = murmur([token & WORD for token in context])[0]
    return int(murmur([first & WORD, first >> 32, second & WORD, second >> 32, hashed])[0])


def chosen_key(settings, context, seed, position):
    key, alpha = settings["key"], settings.get("alpha")
    if (second := settings.get("second_key")) is not None:
        return key if coin(key, second, context) < int((alpha or 0.5) * 2**32) else second
    if alpha is None:
        return key
    with np.errstate(divide="ignore"):
        scores = np.log([1 - alpha, alpha]) + gumbel(seed, position, [0, 1])
    return subkey(key, [b"key_a", b"key_b"][scores.argmax()])


def marked_context(settings, prompt, output):
    """The context of the next token, or None if that gets the ordinary draw."""
    width, is_vllm = settings.get("context_width", 4), settings.get("scheme", "vllm") == "vllm"
    history = prompt + output
    context = history[-width:]
    if not context or (is_vllm and len(output) < width):
        return None
    if not settings.get("search_prompt"):
        history = output if is_vllm else prompt[-width:] + output
    earlier = [history[end - width : end] for end in range(width, len(history))]
    most = settings.get("max_history", 8192 if is_vllm else -1)
    return None if context in earlier[::-1][: None if most == -1 else most] else context
