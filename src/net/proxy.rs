//! Which requests go through an HTTP proxy, and the tunnel that carries TLS through one.

use std::net::IpAddr;

use http::{HeaderValue, Uri};
use hyper_util::client::proxy::matcher::Matcher;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use super::Origin;
use crate::runtime::{Env, Error, Options, Result, Status};

const MAX_REPLY: usize = 16 << 10;

/// True for this machine and for the clouds' metadata services, which mean something else to a proxy.
pub fn is_local(host: &str) -> bool {
    match host.trim_matches(['[', ']']).parse().map(|ip: IpAddr| ip.to_canonical()) {
        Ok(IpAddr::V4(ip)) => ip.is_loopback() || ip.is_link_local(),
        Ok(IpAddr::V6(ip)) => ip.is_loopback() || ip.is_unicast_link_local() || ip.segments()[..2] == [0xfd00, 0xec2],
        Err(_) => ["localhost", "metadata.google.internal"].iter().any(|name| host.eq_ignore_ascii_case(name)),
    }
}

/// The proxies for `http` and for `https`, each with the name of the setting that gave it.
#[derive(Clone, Default)]
pub(super) struct Proxies {
    by_tls: [Option<(&'static str, String)>; 2],
    exceptions: String,
}

impl Proxies {
    pub fn new(options: &mut Options, env: &Env) -> Result<Self> {
        let variable = |names: [&'static str; 2]| {
            let mut names = names.into_iter().chain(["all_proxy", "ALL_PROXY"]);
            names.find_map(|name| Some((name, env.first(&[name])?)))
        };
        let by_tls = match options.text("proxy") {
            Some(url) if url.trim().eq_ignore_ascii_case("none") => return Ok(Self::default()),
            Some(url) => {
                Proxy::parse("option proxy", &url).map_err(|error| error.about("proxy"))?;
                [(); 2].map(|()| Some(("option proxy", url.clone())))
            }
            None => [["http_proxy", "HTTP_PROXY"], ["https_proxy", "HTTPS_PROXY"]].map(variable),
        };
        Ok(Self { by_tls, exceptions: env.first(&["no_proxy", "NO_PROXY"]).unwrap_or_default() })
    }

    /// A variable that Ferry cannot follow is an error only for a host that it applies to.
    pub fn choose(&self, origin: &Origin) -> Result<Option<Proxy>> {
        match &self.by_tls[usize::from(origin.tls)] {
            Some((setting, url)) if !self.is_exception(origin) => Proxy::parse(setting, url).map(Some),
            _ => Ok(None),
        }
    }

    fn is_exception(&self, origin: &Origin) -> bool {
        // The matcher knows neither ports, nor `*.name`, nor a `*` that covers addresses.
        let port = format!(":{}", origin.port());
        let entries = self.exceptions.split([',', ' ']).map(|entry| entry.strip_suffix(&port).unwrap_or(entry));
        let entries: Vec<_> = entries.map(|entry| entry.strip_prefix("*.").unwrap_or(entry)).collect();
        let matcher = Matcher::builder().all("proxy").no(entries.join(",")).build();
        let is_listed = |uri: Uri| matcher.intercept(&uri).is_none();
        is_local(origin.host())
            || entries.contains(&"*")
            || format!("http://{}", origin.authority).parse().is_ok_and(is_listed)
    }
}

pub(super) struct Proxy {
    pub origin: Origin,
    pub authorization: Option<HeaderValue>,
}

impl Proxy {
    fn parse(setting: &str, url: &str) -> Result<Self> {
        let found = Matcher::builder().all(url.trim()).build().intercept(&Uri::from_static("http://host"));
        let proxy = found.and_then(|found| {
            let origin = Origin::of(found.uri()).ok().filter(|origin| !origin.tls)?;
            Some(Self { origin, authorization: found.basic_auth().cloned() })
        });
        // The URL is not repeated, because it may hold a password.
        proxy.ok_or_else(|| Error::invalid(format!("{setting} must be of the form http://[user:password@]host:port")))
    }

    pub async fn tunnel(&self, tcp: &mut TcpStream, to: &Origin) -> Result<()> {
        let target = format!("{}:{}", to.authority.host(), to.port());
        let authorization = self.authorization.as_ref().and_then(|value| value.to_str().ok());
        let authorization = authorization.map(|value| format!("Proxy-Authorization: {value}\r\n")).unwrap_or_default();
        let request = format!("CONNECT {target} HTTP/1.1\r\nHost: {target}\r\n{authorization}\r\n");
        let broken = |error: std::io::Error| Error::transient(error.to_string());
        tcp.write_all(request.as_bytes()).await.map_err(broken)?;
        // In TLS the client speaks first, so nothing that belongs to the tunnel can be read here.
        let mut reply = Vec::with_capacity(512);
        while !reply.windows(4).any(|bytes| bytes == b"\r\n\r\n") {
            if reply.len() > MAX_REPLY || tcp.read_buf(&mut reply).await.map_err(broken)? == 0 {
                return Err(Error::transient("the proxy gave no whole reply to CONNECT"));
            }
        }
        let reply = String::from_utf8_lossy(&reply);
        let status = reply.strip_prefix("HTTP/1.").and_then(|rest| rest.split_whitespace().nth(1)?.parse::<u16>().ok());
        match status {
            Some(200..=299) => Ok(()),
            Some(code @ (403 | 407)) => Err(Status::Denied.error(format!("the proxy refused with HTTP {code}"))),
            Some(code) => Err(Error::transient(format!("the proxy failed with HTTP {code}"))),
            None => Err(Error::transient("the proxy does not speak HTTP")),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn is_proxied(url: &str, exceptions: &str) -> bool {
        let env = [("ALL_PROXY", "proxy:3128"), ("NO_PROXY", exceptions)];
        let env = Env(env.map(|(name, value)| (name.to_owned(), value.to_owned())).into());
        let proxies = Proxies::new(&mut Options::parse("test", []).unwrap(), &env).unwrap();
        proxies.choose(&Origin::of(&url.parse().unwrap()).unwrap()).unwrap().is_some()
    }

    #[test]
    fn this_machine_and_metadata_services_are_never_proxied() {
        for host in ["169.254.169.254", "169.254.170.23", "[fd00:ec2::254]", "127.0.0.2:80", "[::1]", "LocalHost"] {
            assert!(!is_proxied(&format!("http://{host}"), ""), "{host}");
        }
        assert!(is_proxied("http://10.1.2.3", "") && is_proxied("http://localhost.example", ""));
    }

    #[test]
    fn exceptions_are_read_in_their_usual_forms() {
        for listed in ["*", "b.example", ".b.example", "*.b.example", "x, B.Example", "x a.b.example:443"] {
            assert!(!is_proxied("https://a.b.example", listed), "{listed}");
        }
        for other in ["", "ab.example", "a.b.example:80", "a"] {
            assert!(is_proxied("https://a.b.example", other), "{other}");
        }
        assert!(!is_proxied("http://10.1.2.3", "10.0.0.0/8") && !is_proxied("http://10.1.2.3", "*"));
    }
}
