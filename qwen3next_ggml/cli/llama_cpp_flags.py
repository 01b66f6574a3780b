"""The flags of llama-cli and llama-server that have no equivalent here: docs/llama-cpp.md."""

from .parser import Foreign

_ANY = ".*"
_VALUE = r"(?!--?[A-Za-z]).*"
_SWITCH = "on|off|auto|true|false|enabled|disabled|0|1|-1"
_ON = "|on|auto|true|enabled|1|-1"
_ZERO, _ONE, _NEGATIVE = r"0(\.0*)?", r"1(\.0*)?", r"-[\d.]+"

_SAMPLERS = "the samplers are the penalties, --top-k, --top-p, --min-p and --temp, in that order"
_MAPPED = "weights are always memory-mapped"
_SCHEDULING = "set that with taskset, nice or numactl"
_PLACEMENT = "place the model with -dev, -ts, -ngl and -ncmoe"
_CACHING = "what was evaluated is always kept and reused"
_DRAFTS = "drafts are tuned by --spec-type and --spec-draft-n-max alone"
_LOGS = "warnings and timings go to stderr; redirect that"
_TEXT_ONLY = "only text is supported; leave it out"
_YARN = "YaRN runs with its usual constants; leave it out"

_RULES = {
    # What happens anyway.
    "--jinja --mmap --perf --no-escape --no-context-shift --no-warmup -kvo --kv-offload --repack "
    "--op-offload -cb --cont-batching -kvu --kv-unified --cache-prompt --cache-idle-slots "
    "--swa-full --no-mmproj --no-mmproj-auto --no-mmproj-offload --no-webui --no-ui --simple-io "
    "--no-display-prompt --show-timings --prompt-cache-all -bs --backend-sampling "
    "--no-direct-io -ndio --no-slots --spec-default": Foreign(same=""),
    "-b --batch-size --keep": Foreign("it needs a number", _VALUE, same=r"-?\d+"),
    # These tune a sampler that is off unless one of the refused flags turns it on.
    "--dry-base --dry-allowed-length --dry-penalty-last-n --dry-sequence-breaker --xtc-threshold "
    "--dynatemp-exp --mirostat-lr --mirostat-ent --adaptive-decay": Foreign("", _VALUE, same=_ANY),
    # Harmless: they change speed, memory or looks, and no reply.
    "--no-mmap --mlock -dio --direct-io": Foreign(_MAPPED, harmless=_ANY),
    "-lm --load-mode -lzm --lazy-mode": Foreign(_MAPPED, _VALUE, "auto|mmap", harmless=_ANY),
    "-C --cpu-mask -Cr --cpu-range --cpu-strict --prio --poll --numa -Cb --cpu-mask-batch -Crb "
    "--cpu-range-batch --cpu-strict-batch --prio-batch --poll-batch": Foreign(
        _SCHEDULING, _VALUE, harmless=_ANY
    ),
    "-tb --threads-batch --threads-http": Foreign("-t sets the threads", _VALUE, harmless=_ANY),
    "-nr --no-repack --no-host --no-op-offload --warmup --no-perf -no-kvu --no-kv-unified -nocb "
    "--no-cont-batching": Foreign("this engine has no such setting", harmless=_ANY),
    "-fitt --fit-target -fitc --fit-ctx": Foreign(
        "fitting leaves room for -c tokens", _VALUE, harmless=_ANY
    ),
    "--cache-reuse -ctxcp --ctx-checkpoints --swa-checkpoints -cms --checkpoint-min-step -sps "
    "--slot-prompt-similarity -dt --defrag-thold": Foreign(_CACHING, _VALUE, harmless=_ANY),
    "--spec-draft-n-min --draft-min --draft-n-min --spec-draft-p-min --draft-p-min -ngld "
    "--spec-draft-ngl --gpu-layers-draft --n-gpu-layers-draft -ctkd -ctvd --cache-type-k-draft "
    "--cache-type-v-draft --spec-draft-type-k --spec-draft-type-v --spec-ngram-mod-n-min "
    "--spec-ngram-mod-n-max --spec-ngram-mod-n-match "
    "--spec-ngram-simple-size-n --spec-ngram-simple-size-m --spec-ngram-simple-min-hits "
    "--spec-ngram-map-k-size-n --spec-ngram-map-k-size-m --spec-ngram-map-k-min-hits "
    "--spec-ngram-map-k4v-size-n --spec-ngram-map-k4v-size-m "
    "--spec-ngram-map-k4v-min-hits": Foreign(_DRAFTS, _VALUE, harmless=_ANY),
    "--moe-cache-cpu-share": Foreign("the CPU computes every miss", _VALUE, harmless=_ANY),
    "-co --color --log-colors": Foreign("there are no colours", _SWITCH, harmless=_ANY),
    "-v --verbose --log-verbose --verbose-prompt --log-disable --log-prefix --no-log-prefix "
    "--log-timestamps --no-log-timestamps --no-show-timings": Foreign(_LOGS, harmless=_ANY),
    "-lv --verbosity --log-verbosity": Foreign(_LOGS, _VALUE, harmless=_ANY),
    "--slots --props --ui --webui": Foreign("the server has no such page", harmless=_ANY),
    "-to --timeout": Foreign("the server waits as long as its clients do", _VALUE, harmless=_ANY),
    "-sm --split-mode": Foreign(
        "layers are split over the devices of -dev", _VALUE, "layer", harmless="row|tensor"
    ),
    # Refused, but for the values that ask for what happens anyway.
    "-fa --flash-attn": Foreign("attention is always flash attention; leave it out", _SWITCH, _ON),
    "-mg --main-gpu": Foreign("choose devices with -dev", _VALUE, "0"),
    "-nkvo --no-kv-offload": Foreign(f"a layer's cache is on the layer's device; {_PLACEMENT}"),
    "-ncffn --n-cpu-ffn": Foreign(_PLACEMENT, _VALUE, "0"),
    "--context-shift": Foreign("a recurrent state cannot forget its oldest tokens; raise -c"),
    "--no-cache-prompt": Foreign(f"{_CACHING}; leave it out"),
    "--mirostat --dry-multiplier --xtc-probability --dynatemp-range": Foreign(
        _SAMPLERS, _VALUE, _ZERO
    ),
    "--typical --typical-p": Foreign(_SAMPLERS, _VALUE, _ONE),
    "--top-nsigma --top-n-sigma --adaptive-target": Foreign(_SAMPLERS, _VALUE, _NEGATIVE),
    "--samplers --sampler-seq --sampling-seq": Foreign(f"{_SAMPLERS}; leave it out", _VALUE),
    "--yarn-ext-factor": Foreign(_YARN, _VALUE, _NEGATIVE),
    "--yarn-attn-factor --yarn-beta-slow": Foreign(_YARN, _VALUE, f"{_NEGATIVE}|{_ONE}"),
    "--yarn-beta-fast": Foreign(_YARN, _VALUE, rf"{_NEGATIVE}|32(\.0*)?"),
    "--override-kv": Foreign(
        "the file's keys hold, but for --rope-scaling and its like, and --chat-template-file"
    ),
    "--no-jinja": Foreign("templates are always Jinja; give one with --chat-template-file"),
    "--reasoning-format": Foreign(
        "reasoning is always told from content; leave it out", _VALUE, "auto|deepseek"
    ),
    "--reasoning-preserve --no-reasoning-preserve": Foreign(
        "set the template's own switch, as in --chat-template-kwargs '{\"preserve_thinking\":true}'"
    ),
    "-e --escape": Foreign("text is used as given; write $'a\\nb' in the shell, or use -f"),
    "-sp --special": Foreign("control tokens are never printed; use Model.detokenize"),
    "-mli --multiline-input": Foreign("in chat, end a line with \\ to add another"),
    "--in-prefix --in-suffix --in-prefix-bos": Foreign("use chat with --chat-template-file"),
    "--prompt-cache-ro": Foreign("give --prompt-cache a copy of the file"),
    "--log-file": Foreign(_LOGS),
    "-mm --mmproj -mmu --mmproj-url --mmproj-auto --image --audio --video --image-min-tokens "
    "--image-max-tokens": Foreign(_TEXT_ONLY),
    "--lora --lora-scaled": Foreign("merge the adapter into the model with llama-export-lora"),
    "--control-vector --control-vector-scaled --control-vector-layer-range --embedding "
    "--embeddings --rerank --reranking --pooling": Foreign("use llama.cpp for that"),
    "--draft --draft-n --draft-max": Foreign("it is now --spec-draft-n-max"),
    "-mu --model-url -dr --docker-repo": Foreign("use -hf, or download the file and use -m"),
    "-hft --hf-token": Foreign("set HF_TOKEN in the environment"),
    "--offline": Foreign("set HF_HUB_OFFLINE=1 in the environment"),
    "--check-tensors": Foreign("run `qwen3next-ggml gguf check --deep FILE`"),
    "--list-devices": Foreign("run `qwen3next-ggml devices`"),
    "--path --api-prefix --models-dir --models-preset --slot-save-path --media-path": Foreign(
        "the server has one model and fixed endpoints, and reads no other file; leave it out"
    ),
    # Those of one command, given to another.
    "-cnv --conversation -i --interactive -if --interactive-first -st --single-turn -sys "
    "--system-prompt -sysf --system-prompt-file": Foreign("use `qwen3next-ggml chat`"),
    "-rea --reasoning --reasoning-effort --reasoning-budget --chat-template --chat-template-file "
    "--chat-template-kwargs": Foreign("this command applies no template; use chat or serve"),
    "-no-cnv --no-conversation": Foreign("use `qwen3next-ggml generate`"),
    "--host --port --api-key --api-key-file -a --alias --metrics --ssl-key-file "
    "--ssl-cert-file --cors-origins": Foreign("use `qwen3next-ggml serve`"),
}

FLAGS = {flag: rule for flags, rule in _RULES.items() for flag in flags.split()}
