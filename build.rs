fn main() {
    // Thread-exit destructors point into the library, so it must stay mapped after dlclose.
    println!("cargo::rustc-link-arg-cdylib=-Wl,-z,nodelete");
    println!("cargo::rustc-link-arg-cdylib=-Wl,-soname,libferry.so.1");
    println!("cargo::rerun-if-changed=build.rs");
}
