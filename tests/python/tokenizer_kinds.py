"""Small tokenizers of every kind, and texts to try them on."""

import functools
import json
import random
import unicodedata

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, processors, trainers
from tokenizers import normalizers as norm
from tokenizers import pre_tokenizers as pre

TEXTS = [
    "It's 3:45pm; they'LL've paid $1,000,000.50 in  2024,\r\n\n7 ½ x² Ⅷ ١٢٣ \t9 . do not ' n't",
    "Größenwahn, déjà vu, naïve e\u0301; İstanbul ΟΔΥΣΣΕΥΣ Привет, мир! مرحبا بالعالم שָׁלוֹם",
    "日本語のテキスト。\u3000中文，한국어. हिन्दी ไทย \u00a0\u2003\u0085\u180e\u200b\ufffd\x00\x04.",
    "👩‍👩‍👧 🙂🙂 🇩🇪 ❤️ 🫠 𝔘𝔫𝔦 ﬁ ｶﾞ ª\u0301 \u1112\u1161\u11ab Tiếng Vie\u0323\u0302t ▁ _ ##",
    " [CLS]a[MASK] [mask] <|im_start|>user\n<|endoftext|> <|im_end <s> a</s>b  <mask> <unk><pad>",
    "<extra_id_0> <extra_id_99>x <0x41> <new> Déjà <left> <right>  word words sword",
    "a" * 100 + " " + "b" * 101 + " unaffable.......",
]
SPECIAL = ["<unk>", "<s>", "</s>", "<pad>", "<mask>", "<|endoftext|>", "<|im_start|>"]
LLAMA_3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)


@functools.cache
def random_texts(count, seed=1):
    """Of characters as old as Unicode 3.2: for the newest, the libraries' tables may differ."""
    known = [chr(code) for code in range(0x30000)]
    known = [c for c in known if unicodedata.ucd_3_2_0.category(c) not in ("Cn", "Cs")]
    words = " ".join(TEXTS[:-1]).split(" ")
    pools = [known, words, words, "".join(TEXTS[:-1]), [" ", " ", " ", "  ", "\n", "the", "1"]]
    chance = random.Random(seed)
    return [
        "".join(chance.choice(chance.choice(pools)) for _ in range(chance.randrange(1, 60)))
        for _ in range(count)
    ]


def trained(model, cuts, normalizer=None, decoder=None, **options):
    tokenizer = Tokenizer(model)
    tokenizer.pre_tokenizer = pre.Sequence(cuts)
    if normalizer:
        tokenizer.normalizer = norm.Sequence(normalizer)
    if decoder:
        tokenizer.decoder = decoder
    trainer = getattr(trainers, type(model).__name__.replace("BPE", "Bpe") + "Trainer")
    options = {"vocab_size": 1500, "special_tokens": SPECIAL, "show_progress": False} | options
    tokenizer.train_from_iterator(TEXTS + random_texts(60, seed=2), trainer(**options))
    return tokenizer


def byte_level(cuts=(), normalizer=None, uses_regex=True, prefix=False, **model):
    cuts = [*cuts, pre.ByteLevel(add_prefix_space=prefix, use_regex=uses_regex)]
    alphabet = pre.ByteLevel.alphabet()
    return trained(
        models.BPE(**model), cuts, normalizer, decoders.ByteLevel(), initial_alphabet=alphabet
    )


def starting_with_bos(tokenizer):
    start = processors.TemplateProcessing("<s> $A", "<s> $A <s>:1 $B:1", [("<s>", 1)])
    tokenizer.post_processor = processors.Sequence([processors.ByteLevel(), start])
    return tokenizer


def qwen():
    return byte_level(
        [pre.Split(Regex(LLAMA_3.replace("{1,3}", "")), "isolated")], [norm.NFC()], False
    )


def llama_3():
    file = json.loads(byte_level([pre.Split(Regex(LLAMA_3), "isolated")], None, False).to_str())
    file["model"] |= {"ignore_merges": True, "merges": file["model"]["merges"][:-200]}
    return starting_with_bos(Tokenizer.from_str(json.dumps(file)))


def llama_2():
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer = trained(
        models.BPE(unk_token="<unk>", fuse_unk=True, byte_fallback=True),
        [],
        [norm.Prepend("▁"), norm.Replace(" ", "▁")],
        decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)]),
        special_tokens=SPECIAL + [f"<0x{byte:02X}>" for byte in range(0xF0)],
    )
    file = json.loads(tokenizer.to_str())
    file |= {"added_tokens": file["added_tokens"][: len(SPECIAL)], "pre_tokenizer": None}
    return starting_with_bos(Tokenizer.from_str(json.dumps(file)))


def unigram():
    normalizer = [norm.NFKC(), norm.Strip(), norm.Replace(Regex(" {2,}"), " ")]
    cuts = [pre.Metaspace(prepend_scheme="first")]
    return trained(models.Unigram(), cuts, normalizer, decoders.Metaspace(), unk_token="<unk>")


def word_pieces():
    normalizer = [norm.NFD(), norm.Lowercase(), norm.StripAccents()]
    cuts = [pre.Whitespace(), pre.Digits()]
    return trained(models.WordPiece(unk_token="<unk>"), cuts, normalizer, decoders.WordPiece())


def word_level():
    cuts = [pre.WhitespaceSplit(), pre.Punctuation("contiguous"), pre.CharDelimiterSplit("a")]
    return trained(models.WordLevel(unk_token="<unk>"), cuts, [norm.NFKD()])


def with_suffix():
    cuts = [
        pre.Split(Regex(r"[\w[.,]]+|\p{Han}"), "removed", invert=True),
        pre.Split("e", "merged_with_previous"),
        pre.Split(Regex(r"\d"), "merged_with_next"),
    ]
    marks = {"continuing_subword_prefix": "##", "end_of_word_suffix": "</w>"}
    return trained(models.BPE(unk_token="<unk>"), cuts, None, decoders.BPEDecoder(), **marks)


def with_flags():
    tokenizer = byte_level([pre.Digits(True)], [norm.Lowercase()], prefix=True)
    tokenizer.add_tokens(
        [
            AddedToken("<left>", lstrip=True),
            AddedToken("<right>", rstrip=True, normalized=False),
            AddedToken("word", single_word=True),
            "DÉJÀ",
        ]
    )
    tokenizer.post_processor = processors.RobertaProcessing(("</s>", 2), ("<s>", 1))
    return tokenizer


KINDS = [qwen, llama_3, llama_2, unigram, word_pieces, word_level, with_suffix, with_flags]


def write_folder(folder, tokenizer, settings, model_type=None, has_json=True):
    folder.mkdir()
    if has_json:
        tokenizer.save(str(folder / "tokenizer.json"))
    else:
        tokenizer.model.save(str(folder))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    if model_type:
        (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    return folder
