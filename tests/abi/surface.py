"""Prints the ABI as facts, one on each line. A release saves them as released-MAJOR.MINOR.txt."""

from support.abi import ffi, lib


def facts():
    for name in dir(lib):
        value = getattr(lib, name)
        if not isinstance(value, int):
            yield f"function {name}: {ffi.getctype(ffi.typeof(value))}"
        elif name != "FERRY_ABI_MINOR":
            yield f"constant {name} = {value}"
    for name in ffi.list_types()[0]:
        kind = ffi.typeof(name)
        yield f"type {name}: {ffi.getctype(kind)}"
        fields = (kind.fields or []) if kind.kind == "struct" else []
        for field_name, field in fields:
            yield f"field {name}.{field_name}: {ffi.getctype(field.type)} at {field.offset}"
        # Only a struct that states its own size may grow.
        if fields and fields[0][0] != "struct_size":
            yield f"size {name} = {ffi.sizeof(kind)}"


if __name__ == "__main__":
    print("\n".join(sorted(facts())))
