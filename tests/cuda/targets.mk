.PHONY: check-gpu

# Runs the device cases and the speed check on this machine's GPUs.
check-gpu: release
	build/examples/gpu_check $(ARGS)
