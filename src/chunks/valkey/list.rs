//! Listing: a `SCAN` of each primary in turn. The token is the primary's lowest slot and its cursor.

use super::Valkey;
use super::connection::Connection;
use super::errors::{code, malformed, refusal, unexpected};
use super::format::{KeyNames, RECORD_MARK, expire_together, split_record};
use super::node::Lane;
use super::resp::Value;
use crate::chunks::breaker::Access;
use crate::runtime::{Error, Job, Result};
use crate::store::{List, Meta, Page};

/// `COUNT` is only a hint, so each scan asks for a small part of the room that a page has left.
const SCAN_COUNT: &[u8] = b"128";
/// A page ends after this many scans even if few keys matched.
const MAX_SCANS: usize = 256;

impl Valkey {
    pub(super) async fn list_page(&self, list: &List, job: &Job) -> Result<Page> {
        let parse =
            |token: &str| token.split_once(':').and_then(|(slot, cursor)| slot.parse().ok().zip(cursor.parse().ok()));
        let start: Option<(usize, u64)> = list.token.as_deref().map_or(Some((0, 0)), parse);
        let (slot, cursor) = start.ok_or_else(|| Error::invalid("the token is not from this store"))?;
        let mut attempts = self.retries.begin();
        loop {
            match self.list_from(slot, cursor, list, job).await {
                Ok(page) => return Ok(page),
                Err(error) => attempts.after(error).await?,
            }
        }
    }

    async fn list_from(&self, slot: usize, mut cursor: u64, list: &List, job: &Job) -> Result<Page> {
        // No redirection would tell a scan that it has missed a server.
        self.topology.refresh().await?;
        let mut page = Page::default();
        for (first_slot, node) in self.topology.primaries().into_iter().filter(|(first, _)| *first >= slot) {
            if first_slot != slot {
                cursor = 0;
            }
            if page.entries.len() < list.limit / 2 {
                node.breaker.check(Access::Read)?;
                let _permit = node.lanes[Lane::Small as usize].acquire(job.priority(), 1).await;
                let scan = async |connection: &mut Connection| self.scan(connection, cursor, list, &mut page).await;
                cursor = node.pool.with_connection(scan).await.map_err(|error| error.context(node.address()))?;
                if cursor == 0 {
                    continue;
                }
            }
            page.next = Some(format!("{first_slot}:{cursor}"));
            break;
        }
        Ok(page)
    }

    /// Adds to the page until it is half full. Gives the cursor to go on from, which is 0 at the server's end.
    async fn scan(&self, connection: &mut Connection, mut cursor: u64, list: &List, page: &mut Page) -> Result<u64> {
        let prefix = [&*self.key_prefix, &list.prefix].concat();
        let pattern: Vec<_> = prefix.bytes().flat_map(|byte| [b'\\', byte]).chain([b'*']).collect();
        for _ in 0..MAX_SCANS {
            let from = cursor.to_string();
            let reply = connection.call(&[b"SCAN", from.as_bytes(), b"MATCH", &pattern, b"COUNT", SCAN_COUNT]).await?;
            let (next, keys) = parse_scan(reply)?;
            let chunks = keys.into_iter().filter(|key| key.starts_with(&prefix) && !key.contains(RECORD_MARK));
            self.describe(connection, chunks.map(KeyNames::new).collect(), page).await?;
            if page.entries.len() > list.limit {
                return Err(malformed("a scan gave far more keys than were asked for"));
            }
            cursor = next;
            if cursor == 0 || page.entries.len() >= list.limit / 2 {
                break;
            }
        }
        Ok(cursor)
    }

    async fn describe(&self, connection: &mut Connection, keys: Vec<KeyNames>, page: &mut Page) -> Result<()> {
        if keys.is_empty() {
            return Ok(());
        }
        // Otherwise a listing would make every chunk young. A server before 7.2 refuses it, which does no other harm.
        connection.queue(&[b"CLIENT", b"NO-TOUCH", b"ON"]);
        for KeyNames { chunk, record, .. } in &keys {
            for (command, key) in [("STRLEN", chunk), ("PTTL", chunk), ("MGET", record), ("PTTL", record)] {
                connection.queue(&[command.as_bytes(), key.as_bytes()]);
            }
        }
        connection.call(&[b"CLIENT", b"NO-TOUCH", b"OFF"]).await?;
        for KeyNames { chunk, .. } in keys {
            let (size, ttl) = (connection.value().await?, connection.value().await?);
            let record = (connection.value().await?, connection.value().await?);
            for reply in [&size, &ttl] {
                if let Value::Error(reply) = reply
                    && code(reply) == "NOPERM"
                {
                    return Err(refusal(reply));
                }
            }
            // It may have gone or moved since the scan, or be no string.
            let (Value::Integer(size @ 0..), Value::Integer(ttl @ -1..)) = (size, ttl) else { continue };
            let mut meta = Meta { size: size as u64, ..Meta::default() };
            if let (Value::Array(record), Value::Integer(record_ttl)) = record
                && let [Value::Bulk(record)] = &record[..]
                && expire_together(ttl, record_ttl)
            {
                let text = String::from_utf8_lossy(record);
                (meta.version, meta.modified_ms) = (format!("{text:.80}"), split_record(&text).1);
            }
            page.entries.push((chunk[self.key_prefix.len()..].to_owned(), Some(meta)));
        }
        connection.value().await.map(drop)
    }
}

/// The next cursor, and the keys that are text.
fn parse_scan(reply: Value) -> Result<(u64, Vec<String>)> {
    match reply {
        Value::Array(parts) => match <[Value; 2]>::try_from(parts) {
            Ok([cursor, Value::Array(keys)]) => {
                let cursor = cursor.text().and_then(|cursor| cursor.parse().ok()).ok_or_else(unexpected)?;
                Ok((cursor, keys.iter().filter_map(Value::text).map(str::to_owned).collect()))
            }
            _ => Err(unexpected()),
        },
        Value::Error(reply) => Err(refusal(&reply)),
        _ => Err(unexpected()),
    }
}
