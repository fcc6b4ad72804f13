//! Query strings and JSON bodies, read as leniently as TensorRT-LLM's server reads them.

use std::borrow::Cow;
use std::fmt;
use std::time::Duration;

use serde::de::{IgnoredAny, MapAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::Value;

use crate::cluster::backend::{LONGEST_TTL, Write, check_key, check_prefix};
use crate::runtime::{Error, Result};

pub struct Query<'a>(pub &'a str);

impl<'a> Query<'a> {
    /// The last of a repeated parameter wins.
    pub fn optional(&self, name: &str) -> Option<Cow<'a, str>> {
        form_urlencoded::parse(self.0.as_bytes()).filter(|(given, _)| given == name).last().map(|(_, value)| value)
    }

    fn required(&self, name: &str) -> Result<Cow<'a, str>> {
        self.optional(name).ok_or_else(|| Error::invalid(format!("the query has no {name}")))
    }

    pub fn key(&self) -> Result<Cow<'a, str>> {
        self.required("key").and_then(|key| check_key(&key).map(|()| key))
    }

    pub fn prefix(&self) -> Result<Cow<'a, str>> {
        self.required("key_prefix").and_then(|prefix| check_prefix(&prefix).map(|()| prefix))
    }

    pub fn integer(&self, name: &str) -> Result<i64> {
        parse_integer(&self.required(name)?).ok_or_else(|| not_a(name, "whole number"))
    }

    pub fn flag(&self, name: &str) -> Result<bool> {
        self.optional(name).map_or(Some(false), |text| parse_flag(&text)).ok_or_else(|| not_a(name, "boolean"))
    }
}

/// The body of `/set`. A member that is null counts as absent.
#[derive(Default)]
pub struct SetBody {
    key: Value,
    value: Value,
    ttl: Value,
    expire_time: Value,
    overwrite_if_exists: Value,
}

#[derive(Deserialize)]
#[serde(field_identifier, rename_all = "snake_case")]
enum Member {
    Key,
    Value,
    Ttl,
    ExpireTime,
    OverwriteIfExists,
    #[serde(other)]
    Unknown,
}

/// A derived reader would take an array too, and refuse a repeated member, of which the last must win.
impl<'de> Visitor<'de> for SetBody {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut members: A) -> Result<Self, A::Error> {
        while let Some(member) = members.next_key()? {
            match member {
                Member::Key => self.key = members.next_value()?,
                Member::Value => self.value = members.next_value()?,
                Member::Ttl => self.ttl = members.next_value()?,
                Member::ExpireTime => self.expire_time = members.next_value()?,
                Member::OverwriteIfExists => self.overwrite_if_exists = members.next_value()?,
                Member::Unknown => _ = members.next_value::<IgnoredAny>()?,
            }
        }
        Ok(self)
    }
}

impl SetBody {
    pub fn parse(body: &[u8]) -> Result<Self> {
        let mut json = serde_json::Deserializer::from_slice(body);
        let parsed = json.deserialize_map(Self::default()).and_then(|parsed| json.end().map(|()| parsed));
        parsed.map_err(|error| {
            Error::invalid(format!("the body is not a JSON object of valid Unicode: {:.200}", error.to_string()))
        })
    }

    pub fn write(&self) -> Result<Write<'_>> {
        let key = member(&self.key, "key", "string", Value::as_str)?;
        let key = key.ok_or_else(|| Error::invalid("the body has no key"))?;
        check_key(key)?;
        if member(&self.expire_time, "expire_time", "whole number", integer)?.is_some_and(|time| time >= 0) {
            return Err(Error::invalid("expire_time would be a time on the server's own clock; send ttl instead"));
        }
        Ok(Write {
            key,
            value: member(&self.value, "value", "string", Value::as_str)?.unwrap_or_default(),
            ttl: member(&self.ttl, "ttl", "whole number", integer)?.and_then(ttl),
            create_only: member(&self.overwrite_if_exists, "overwrite_if_exists", "boolean", flag)? != Some(true),
        })
    }
}

fn member<'a, T>(value: &'a Value, name: &str, kind: &str, read: fn(&'a Value) -> Option<T>) -> Result<Option<T>> {
    (!value.is_null()).then(|| read(value).ok_or_else(|| not_a(name, kind))).transpose()
}

pub fn ttl(seconds: i64) -> Option<Duration> {
    (seconds > 0).then(|| Duration::from_secs(seconds as u64).min(LONGEST_TTL))
}

fn not_a(name: &str, kind: &str) -> Error {
    Error::invalid(format!("{name} is not a {kind}"))
}

fn integer(value: &Value) -> Option<i64> {
    match value {
        Value::Bool(on) => Some((*on).into()),
        Value::Number(number) => number.as_i64().or_else(|| whole(number.as_f64()?)),
        Value::String(text) => parse_integer(text),
        _ => None,
    }
}

fn parse_integer(text: &str) -> Option<i64> {
    text.trim().parse().ok().or_else(|| whole(text.trim().parse().ok()?))
}

/// One beyond 64 bits saturates, which keeps its meaning as a TTL.
fn whole(number: f64) -> Option<i64> {
    (number.fract() == 0.0).then_some(number as i64)
}

fn flag(value: &Value) -> Option<bool> {
    match value {
        Value::String(text) => parse_flag(text),
        _ => integer(value).filter(|n| matches!(n, 0 | 1)).map(|n| n == 1),
    }
}

fn parse_flag(text: &str) -> Option<bool> {
    match text.to_ascii_lowercase().as_str() {
        "1" | "true" | "t" | "yes" | "y" | "on" => Some(true),
        "0" | "false" | "f" | "no" | "n" | "off" => Some(false),
        _ => None,
    }
}
