.PHONY: soak

# A million requests under faults, on the release library. ARGS may be `--requests N --seed N`.
soak: tools
	$(VENV)/bin/cmake -S . -B build/soak -G Ninja --log-level=WARNING -DFERRY_BUILD_TESTS=ON
	$(VENV)/bin/cmake --build build/soak --target soak
	FERRY_BUILD=build/soak PYTHONPATH=tests $(PYTHON) tests/soak/run.py $(ARGS)
