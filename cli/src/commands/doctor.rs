use std::net::{SocketAddr, TcpStream, ToSocketAddrs};
use std::time::{Duration, UNIX_EPOCH};

use serde_json::json;
use tempfile::TempDir;

use crate::codes::*;
use crate::cuda::Gpu;
use crate::error::{Error, Result, unless_missing};
use crate::library::{Kv, Memory, Request};
use crate::target::{self, Kind, Options, TRIAL_LIFE, Target};
use crate::{engine_config, ffi, output, signals};

const KEY_PREFIX: &str = "ferry-doctor-";
const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);

/// Check a store and its tiers as a server would use them, and say what to change
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  ferry doctor s3://bucket/kv -o options_file=/etc/ferry/kv.conf
  ferry doctor cache:///dev/shm/ferry -o max_bytes=64GiB
  ferry doctor kv-transfer-config.json

It exits with 1 if any check fails.")]
pub struct Args {
    /// The store, as the server names it; or the JSON that vLLM or SGLang is started with, or a file of that
    url: String,
}

#[derive(Default)]
struct Report {
    /// What is being checked.
    subject: String,
    failures: usize,
}

impl Report {
    fn begin(&mut self, subject: &str, detail: &str) -> Result<()> {
        subject.clone_into(&mut self.subject);
        output::line(
            format!("{subject}: {detail}"),
            json!({"type": "check", "subject": subject, "check": "name", "result": "info",
                "detail": detail, "fix": null}),
        )
    }

    fn say(&self, result: &str, check: &str, detail: &str, fix: Option<&str>) -> Result<()> {
        signals::check()?;
        let json = json!({"type": "check", "subject": self.subject, "check": check, "result": result,
            "detail": detail, "fix": fix});
        let mark = if result == "fail" { "FAIL" } else { result };
        let fix = fix.map(|fix| (format!("{:30}Fix: {fix}", ""), serde_json::Value::Null));
        output::lines([(format!("  {mark:5} {check:21} {detail}").trim_end().to_owned(), json)].into_iter().chain(fix))
    }

    /// `Ok(None)` if it failed, after saying so.
    fn expect<T>(&mut self, check: &str, result: Result<T>, fix: impl Fn(i32) -> &'static str) -> Result<Option<T>> {
        result.map(Some).or_else(|error| {
            self.failures += 1;
            self.say("fail", check, &error.message, Some(fix(error.status))).map(|()| None)
        })
    }

    /// Also reports success.
    fn check(&mut self, check: &str, result: Result<String>, fix: impl Fn(i32) -> &'static str) -> Result<bool> {
        let detail = self.expect(check, result, fix)?;
        detail.map_or(Ok(false), |detail| self.say("ok", check, &detail, None).map(|()| true))
    }
}

pub fn run(args: Args, options: Options) -> Result<()> {
    let (targets, mut report) = (engine_config::targets(&args.url, options)?, Report::default());
    report.begin("ferry", &ffi::version())?;
    match Gpu::open(0) {
        Err(error) if error.status == FERRY_UNSUPPORTED => {
            report.say("info", "cuda driver", "none, so only host memory can be used", None)?;
        }
        gpu => {
            let fix = |_| "give this process a GPU (in a container, --gpus or nvidia.com/gpu), and check nvidia-smi";
            report.check("cuda driver", gpu.map(|gpu| gpu.name), fix)?;
        }
    }
    for target in &targets {
        stack(&mut report, target)?;
    }
    match report.failures {
        0 => output::line("All checks passed.", serde_json::Value::Null),
        count => Err(Error::new(FERRY_PARTIAL, format!("{count} of the checks failed"))),
    }
}

fn stack(report: &mut Report, target: &Target) -> Result<()> {
    // Each stays open, so that the next must fit beside it.
    let mut opened = Vec::new();
    for (name, tier) in target.tiers() {
        report.begin(&format!("tier {name}"), &tier.as_ref().map(Target::shown).unwrap_or_default())?;
        let tier = report.expect("open", tier, |_| "write a URL, such as cache:///dev/shm/ferry")?;
        opened.push(tier.map_or(Ok(None), |tier| store(report, &tier))?);
    }
    report.begin("store", &target.shown())?;
    opened.push(store(report, &target.without_tiers())?);
    if opened.iter().all(Option::is_some) {
        drop(opened);
        let fix = |_| "correct the option, which a server would refuse too; docs/options.md lists them";
        report.check("options", target.rehearse().map(|_| String::new()), fix)?;
    }
    Ok(())
}

/// Gives the handle if it opens, and any folder that stands in. They must go in that order, or the folder is made again.
fn store(report: &mut Report, named: &Target) -> Result<Option<(Kv, Option<TempDir>)>> {
    let open = || {
        let (target, folder) = named.or_temporary()?;
        if folder.is_some() {
            named.open_kv()?;
        }
        let real_name = |error: Error| Error::new(error.status, error.message.replace(&target.rest, &named.rest));
        Ok((target.open_kv().map_err(real_name)?, target, folder))
    };
    let fix = |status| match status {
        FERRY_INVALID => "correct the URL or the option; docs/options.md lists them",
        FERRY_DENIED => {
            "let this user write to the folder (chown, fsGroup, or a group named in the option group), or choose another"
        }
        _ => "make room, or choose another folder",
    };
    let Some((kv, target, folder)) = report.expect("open", open(), fix)? else { return Ok(None) };
    if named.is_absent() {
        report.say("info", "folder", "it does not exist yet, so a temporary one is tried", None)?;
    }
    let (answer, facts) = kv.ping()?;
    for (name, value) in facts.iter().filter(|(name, _)| !name.ends_with("_hits") && !name.ends_with("_misses")) {
        // It includes the bucket, so it is no value for the option of that name.
        report.say("info", if name == "endpoint" { "requests go to" } else { name }, value, None)?;
    }
    let fact = |name: &str| facts.iter().find(|fact| fact.0 == name).map(|fact| &*fact.1);
    let sizes = [fact("max_bytes"), named.options.get("max_bytes")].map(|size| target::size(size?).ok());
    if let [Some(actual), Some(wanted)] = sizes
        && actual.abs_diff(wanted) >= 16 << 10
    {
        let detail = format!("the cache was made with {}, which stays in force", output::size(actual));
        report.say("warn", "max_bytes", &detail, Some("ferry gc URL --resize SIZE changes it, and empties it"))?;
    }
    if reach(report, &target, answer, &facts)? {
        permissions(report, &target, &kv)?;
    }
    Ok(Some((kv, folder)))
}

/// Any answer from the store proves the way to it. Without one, each step is tried alone. True if it can be used.
fn reach(report: &mut Report, target: &Target, answer: Result<()>, facts: &[(String, String)]) -> Result<bool> {
    let all = |name: &'static str| facts.iter().filter(move |fact| fact.0 == name).map(|fact| &*fact.1);
    let (proxy, endpoint) = (all("proxy").next(), all("endpoint").next());
    let is_tls = target.is_tls() || endpoint.is_some_and(|url| url.starts_with("https:"));
    let is_silent = answer.as_ref().is_err_and(|error| matches!(error.status, FERRY_UNAVAILABLE | FERRY_TIMEOUT));
    let mut is_whole = true;
    for place in proxy.or(endpoint).into_iter().chain(all("server")) {
        let fixed = target.options.get("resolve");
        let Some(addresses) =
            report.expect("dns", resolve(place, fixed), |_| "correct the host's name, or this machine's DNS")?
        else {
            is_whole = false;
            continue;
        };
        let shown: Vec<_> = addresses.iter().take(4).map(SocketAddr::to_string).collect();
        report.say("ok", "dns", &shown.join(", "), None)?;
        let fix = |_| match proxy {
            Some(_) => "correct the proxy variables, or bypass them with NO_PROXY or the option proxy=none",
            None => "correct the host and port, start the server, or open the firewall",
        };
        is_whole &= report.check("connect", connect(&addresses), fix)?;
    }
    let has_credentials = all("credentials").all(|source| source != "none");
    let fix = |status| match (status, target.kind) {
        (FERRY_DENIED, Kind::Valkey) => "correct the options user and password, or the user's ACL",
        (FERRY_DENIED, Kind::Objects) if has_credentials => {
            "correct the credentials, or let them read and list (on S3, s3:GetObject and s3:ListBucket)"
        }
        (_, Kind::Objects) if !has_credentials => "set up one of those sources, or put keys in an options_file",
        (FERRY_INVALID, Kind::Objects) => "correct the bucket's name, endpoint or region, or create the bucket",
        _ if is_silent && is_tls => {
            "trust the server's certificate with ca_bundle, or if it has no TLS, use a plain URL"
        }
        _ if is_silent => "check that this is the store's own port, and whether it wants TLS",
        _ => "correct the URL, or the permissions of what it names",
    };
    if is_silent && !is_whole {
        return Ok(false);
    }
    if is_tls && has_credentials && !is_silent {
        report.say("ok", "tls", "", None)?;
    }
    report.check(
        if is_silent && is_tls && has_credentials { "tls" } else { "access" },
        answer.map(|()| String::new()),
        fix,
    )
}

/// `place` is a URL, or a host and port.
fn resolve(place: &str, fixed: Option<&str>) -> Result<Vec<SocketAddr>> {
    let authority = place.split_once("://").map_or(place, |(_, rest)| rest.split('/').next().unwrap_or(rest));
    let with_port = authority.rsplit_once(':').and_then(|(host, port)| Some((host, port.parse().ok()?)));
    let (host, port) = with_port.unwrap_or((authority, if place.starts_with("https:") { 443 } else { 80 }));
    let look_up = |host: &str| {
        let found = (host.trim().trim_matches(['[', ']']), port).to_socket_addrs();
        found
            .map(Vec::from_iter)
            .map_err(|error| Error::new(FERRY_UNAVAILABLE, format!("{host} does not resolve: {error}")))
    };
    Ok(fixed.unwrap_or(host).split(',').map(look_up).collect::<Result<Vec<_>>>()?.concat())
}

fn connect(addresses: &[SocketAddr]) -> Result<String> {
    let mut cause = String::new();
    for address in addresses.iter().take(4) {
        match TcpStream::connect_timeout(address, CONNECT_TIMEOUT) {
            Ok(_) => return Ok(address.to_string()),
            Err(error) => cause = format!("{address}: {error}"),
        }
    }
    Err(Error::new(FERRY_UNAVAILABLE, cause))
}

fn permissions(report: &mut Report, target: &Target, kv: &Kv) -> Result<()> {
    let key = format!("{KEY_PREFIX}{:016x}", fastrand::u64(..));
    let done = |request: Result<Request>| request?.ok().map(|_| String::new());
    let fix = |on_s3: &'static str| {
        move |status| match (status, target.kind) {
            (FERRY_DENIED, Kind::Objects) => on_s3,
            (FERRY_DENIED, Kind::Valkey) => "allow that command and these keys in the user's ACL",
            (FERRY_DENIED, _) => "give this user the right to write to the folder",
            _ => "correct what the store's message names",
        }
    };
    let mut listed_keys = Vec::new();
    let listed = kv.list(KEY_PREFIX, |page| {
        listed_keys = page;
        Err(Error::new(FERRY_NOT_FOUND, "one page is enough"))
    });
    let limit_ms = UNIX_EPOCH.elapsed().unwrap_or_default().saturating_sub(TRIAL_LIFE).as_millis() as i64;
    listed_keys.retain(|left| left.name.len() == key.len() && (1..limit_ms).contains(&left.modified_ms));
    let to_delete: Vec<_> = listed_keys.iter().map(|left| &*left.name).chain([&*key]).collect();
    report.check("list", unless_missing(listed).map(|_| String::new()), fix("allow listing (s3:ListBucket)"))?;
    let miss = unless_missing(done(kv.exists(&[&key]))).map(|_| String::new());
    report.check("lookup", miss, fix("allow s3:ListBucket, or set forbidden_is_missing=true"))?;
    if !report.check(
        "delete",
        done(kv.delete(&to_delete)),
        fix("allow deletes (s3:DeleteObject), unless it is read-only by design"),
    )? {
        return report.say("warn", "write", "not tried, since what it wrote could not be removed", None);
    }
    let mut write = || {
        let (mut sent, mut received) = ([0; 4096], [0; 4096]);
        fastrand::fill(&mut sent);
        let put = |mut bytes: [u8; 4096], flags| done(kv.put(&[(&key, Memory::host(&mut bytes))], flags));
        if !report.check("write", put(sent, 0), fix("allow writes (s3:PutObject), and use of the bucket's KMS key"))? {
            return Ok(());
        }
        let read = done(kv.get(&[(&key, Memory::host(&mut received))]));
        let wrong = Error::new(FERRY_CORRUPT, "the bytes that came back are not those that were written");
        report.check(
            "read",
            read.and_then(|ok| (sent == received).then_some(ok).ok_or(wrong)),
            fix("allow reads (s3:GetObject)"),
        )?;
        let fix = |_| "upgrade the store: create-only puts and checkpoint commits need it; see docs/stores.md";
        report.check("create-only write", refused(put(sent, FERRY_FLAG_CREATE_ONLY)), fix)?;
        if target.kind == Kind::Objects {
            let fs = target.open_fs()?;
            let replace = |version: &str| {
                let writer = fs.writer(&key, &[format!("if_version={version}")])?;
                writer.write(&mut [0]).and_then(|()| writer.finish()).map(|()| String::new())
            };
            let twice = fs.stat(&key).and_then(|old| replace(&old.data).and_then(|_| refused(replace(&old.data))));
            report.check("conditional replace", twice, fix)?;
        }
        Ok(())
    };
    let result = write();
    report.expect("clean up", done(kv.delete(&[&key])), |_| "remove that key by hand").and(result)
}

/// The outcome of a write whose condition does not hold.
fn refused(result: Result<String>) -> Result<String> {
    match result {
        Ok(_) => Err(Error::new(FERRY_UNSUPPORTED, "the store ignored the condition, and wrote anyway")),
        Err(error) if error.status == FERRY_CONFLICT => Ok(String::new()),
        failure => failure,
    }
}
