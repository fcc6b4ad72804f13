.PHONY: fuzz

SECONDS ?= 120
PARSERS ?= resp zmtp msgpack profiles cache_header cache_index codec

# Coverage-guided fuzzing of Ferry's own parsers. Every access of theirs is bounds-checked, so it needs no sanitizer.
fuzz:
	test -x .tools/cargo-fuzz/bin/cargo-fuzz || cargo install --locked --debug --root .tools/cargo-fuzz cargo-fuzz
	for parser in $(PARSERS); do .tools/cargo-fuzz/bin/cargo-fuzz run --sanitizer none $$parser -- \
	  -dict=fuzz/words.dict -max_len=8192 -max_total_time=$(SECONDS) || exit; done
