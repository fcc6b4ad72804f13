use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::codes::*;
use crate::cuda::Gpu;
use crate::error::{Error, Result};
use crate::library::{Kv, Memory, Request, allocate};
use crate::target::{self, Kind, Options, Target};
use crate::{ffi, output};

const DEFAULT_BYTES: u64 = 1 << 30;
/// A block of 16 tokens in one head, as on each of eight GPUs that share a 70B model.
const SMALL_PAGE: usize = 4096;

/// Measure puts, gets and lookups on your own store, under a prefix that it then removes
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  ferry bench s3://bucket/kv --size 32MiB --concurrency 32
  ferry bench cache:///dev/shm/ferry -o max_bytes=4GiB --gpu 0 --json")]
pub struct Args {
    /// A KV store
    url: String,
    /// The size of each chunk
    #[arg(long, default_value = "8MiB", value_parser = target::size)]
    size: u64,
    /// How many chunks [default: 1 GiB of them, at most 4096 or half of a cache]
    #[arg(long, value_parser = clap::value_parser!(u32).range(1..=1_000_000))]
    count: Option<u32>,
    /// Requests under way at once
    #[arg(long, default_value_t = 16, value_parser = clap::value_parser!(u16).range(1..=1024))]
    concurrency: u16,
    /// Use this GPU's memory, in place of the host's. It also times small pages, without and with the copy kernel
    #[arg(long, value_name = "INDEX")]
    gpu: Option<u16>,
}

pub fn run(args: Args, options: Options) -> Result<()> {
    if args.size == 0 {
        return Err(Error::invalid("--size must be at least one byte"));
    }
    let named = Target::new(&args.url, options)?;
    let (target, _folder) = named.or_temporary()?;
    // Otherwise lookups would be answered from memory.
    let target = if target.has_only_keys() { target } else { target.with("size_cache_entries", 0) };
    let (kv, gpu) = (target.open_kv()?, args.gpu.map(Gpu::open).transpose()?);
    let room = kv.figures()?.get("max_bytes").map_or(DEFAULT_BYTES, |bytes| DEFAULT_BYTES.min(bytes / 2));
    if target.kind == Kind::Cache && !named.is_absent() {
        output::warn("its chunks evict others from a full cache");
    }
    let count = args.count.map_or((room / args.size).clamp(1, 4096), u64::from);
    let prefix = format!("ferry-bench-{:016x}/", fastrand::u64(..));
    let names: Vec<_> = (0..count).map(|index| format!("{prefix}{index}")).collect();
    let keys: Vec<_> = names.iter().map(String::as_str).collect();
    // It writes nothing that it could not remove.
    kv.delete(&keys[..1])?.ok()?;

    describe(&args, &named, count, gpu.as_ref())?;
    let round = |kv: &Kv, page| {
        let measured = measure(&args, kv, &keys, gpu.as_ref(), page);
        let flushed = kv.flush().and_then(Request::ok);
        let removed = keys.chunks(1000).try_for_each(|keys| kv.delete(keys)?.ok().map(drop));
        removed
            .inspect_err(|_| output::warn(&format!("chunks remain under {prefix}")))
            .and(measured)
            .and(flushed.map(drop))
    };
    round(&kv, args.size as usize)?;
    drop(kv);
    for has_kernel in gpu.iter().flat_map(|_| [false, true]) {
        output::line(
            format!("In scattered pages of {}, with cuda_kernel={has_kernel}:", output::size(SMALL_PAGE as u64)),
            json!({"type": "pages", "page_bytes": SMALL_PAGE, "cuda_kernel": has_kernel}),
        )?;
        let kv = target.clone().with("cuda_kernel", has_kernel).open_kv()?;
        round(&kv, SMALL_PAGE)?;
        if has_kernel {
            report_kernel(&kv.metrics()?)?;
        }
    }
    Ok(())
}

fn describe(args: &Args, target: &Target, count: u64, gpu: Option<&Gpu>) -> Result<()> {
    let read = |path| std::fs::read_to_string(path).unwrap_or_default();
    let (cpu_info, kernel) = (read("/proc/cpuinfo"), read("/proc/sys/kernel/osrelease"));
    let model = cpu_info.lines().find_map(|line| line.strip_prefix("model name")?.split_once(": "));
    let (processor, kernel) = (model.map_or(std::env::consts::ARCH, |(_, name)| name), kernel.trim());
    let (cores, version, url) = (std::thread::available_parallelism()?, ffi::version(), target.shown());
    let (memory, size) = (gpu.map_or("host", |gpu| &gpu.name), output::size(args.size));
    let json = json!({"type": "setup", "version": version, "processor": processor, "cores": cores, "kernel": kernel,
        "url": url, "memory": memory, "chunk_bytes": args.size, "count": count, "concurrency": args.concurrency});
    output::lines([
        (format!("Ferry {version} on {processor}, {cores} cores, Linux {kernel}"), json),
        (format!("{url}: {count} chunks of {size} in {memory} memory, {} at once", args.concurrency), Value::Null),
        (format!("{:6} {:>14} {:>12} {:>10} {:>10}", "", "THROUGHPUT", "REQUESTS/S", "P50 MS", "P99 MS"), Value::Null),
    ])
}

fn measure(args: &Args, kv: &Kv, keys: &[&str], gpu: Option<&Gpu>, page: usize) -> Result<()> {
    let lanes = keys.len().min(args.concurrency.into());
    let mut expected = allocate(args.size)?;
    for value in expected.as_chunks_mut().0 {
        // Bell-shaped bf16, which compresses about as well as real KV.
        let sum: f32 = std::iter::repeat_with(|| fastrand::f32() - 0.5).take(3).sum();
        *value = ((sum.to_bits() >> 16) as u16).to_le_bytes();
    }
    // The last is the source of every put, and each of the others takes one lane's gets.
    let mut host: Vec<_> =
        (0..lanes).map(|_| allocate(args.size)).chain([Ok(expected.clone())]).collect::<Result<_>>()?;
    let mut device: Vec<_> =
        gpu.iter().flat_map(|gpu| host.iter().map(|bytes| gpu.upload(bytes))).collect::<Result<_>>()?;
    let memory: Vec<_> = match gpu {
        Some(_) => device.iter_mut().map(|buffer| Memory::device_pages(buffer, page)).collect(),
        None => host.iter_mut().map(|bytes| vec![Memory::host(bytes)]).collect(),
    };
    gpu.map(|_| kv.prepare_gpu()).transpose()?;
    phase("put", keys, lanes, args.size, |key, _| kv.put(&[(key, &memory[lanes])], 0))?;
    phase("get", keys, lanes, args.size, |key, lane| kv.get(&[(key, &memory[lane])]))?;
    phase("lookup", keys, lanes, 0, |key, _| kv.exists(&[key]))?;
    report_compression(&kv.metrics()?)?;
    if let Some(gpu) = gpu {
        host = device.iter().map(|buffer| gpu.download(buffer)).collect::<Result<_>>()?;
    }
    if host.iter().all(|bytes| *bytes == expected) {
        Ok(())
    } else {
        Err(Error::new(FERRY_CORRUPT, "a get gave wrong bytes"))
    }
}

/// For each store that compresses.
fn report_compression(metrics: &str) -> Result<()> {
    let bytes = |form: &str| {
        let start = format!("ferry_kv_compression_bytes_total{{form=\"{form}\",");
        metrics.lines().filter_map(move |line| {
            let (labels, value) = line.strip_prefix(&start)?.rsplit_once("\"} ")?;
            Some((labels.rsplit('"').next()?, value.parse::<f64>().ok()?))
        })
    };
    let row = |((tier, original), (_, stored)): ((&str, f64), (_, f64))| {
        let (ratio, place) =
            (original / stored, if tier == "store" { "the store".into() } else { format!("tier {tier}") });
        let text = format!("Compression in {place}: {ratio:.2}x, of random bf16");
        (stored > 0.0).then(|| (text, json!({"type": "compression", "tier": tier, "ratio": ratio})))
    };
    output::lines(bytes("original").zip(bytes("stored")).filter_map(row))
}

/// The driver may refuse the kernel, or the pages be unaligned, and then the figures are those of the copy engines.
fn report_kernel(metrics: &str) -> Result<()> {
    let value =
        |line: &str| line.strip_prefix("ferry_cuda_kernel_bytes_total")?.rsplit(' ').next()?.parse::<u64>().ok();
    let bytes: u64 = metrics.lines().filter_map(value).sum();
    output::line(format!("The kernel copied {}", output::size(bytes)), json!({"type": "kernel", "bytes": bytes}))
}

/// Makes one request for each key, from `lanes` threads.
fn phase(
    name: &str,
    keys: &[&str],
    lanes: usize,
    size: u64,
    call: impl Fn(&str, usize) -> Result<Request> + Sync,
) -> Result<()> {
    let (next, counter, began) = (AtomicUsize::new(lanes), output::key_counter(name), Instant::now());
    let lane = |lane: usize| {
        let indices = std::iter::once(lane).chain(std::iter::repeat_with(|| next.fetch_add(1, Relaxed)));
        let time = |key: &&str| {
            let began = Instant::now();
            call(key, lane)?.ok().map(|_| began.elapsed()).inspect(|_| counter.inc(1))
        };
        indices.map_while(|index| keys.get(index)).map(time).collect::<Result<Vec<Duration>>>()
    };
    let times = std::thread::scope(|scope| {
        let threads: Vec<_> = (0..lanes).map(|index| scope.spawn(move || lane(index))).collect();
        threads.into_iter().map(|thread| thread.join().expect("it does not panic")).collect::<Result<Vec<_>>>()
    });
    let (rate, mut times) = (keys.len() as f64 / began.elapsed().as_secs_f64(), times?.concat());
    times.sort_unstable();
    let [p50, p99] = [50, 99].map(|percent| times[(times.len() * percent).div_ceil(100) - 1].as_secs_f64() * 1e3);
    let bytes = (rate * size as f64) as u64;
    let throughput = if size == 0 { "-".to_owned() } else { output::size(bytes) + "/s" };
    drop(counter);
    output::line(
        format!("{name:6} {throughput:>14} {rate:>12.1} {p50:>10.3} {p99:>10.3}"),
        json!({"type": name, "bytes_per_s": bytes, "requests_per_s": rate, "p50_ms": p50, "p99_ms": p99}),
    )
}
