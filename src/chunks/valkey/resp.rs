//! RESP2, the servers' protocol. It uses nothing else of Ferry, so that `fuzz/` can build it alone.
//!
//! The `redis` and `fred` crates both gather a whole value before they hand it over, and copy one that they send.

/// The longest line: a status, an error or a number.
const MAX_LINE: usize = 4096;
/// A slot map, the deepest reply, has four levels.
const MAX_DEPTH: usize = 8;

/// What is wrong with a reply.
pub type Malformed = &'static str;
/// The thing and how many bytes it took, or `None` if more must arrive first.
pub type Parsed<T> = Result<Option<(T, usize)>, Malformed>;

/// The first line of a reply. What a `Bulk` or an `Array` holds comes after it.
#[derive(Debug, PartialEq)]
pub enum Header {
    Status,
    Error(String),
    Integer(i64),
    Nil,
    Bulk(u64),
    Array(u64),
}

/// A whole reply.
#[derive(Debug, PartialEq)]
pub enum Value {
    Status,
    Error(String),
    Integer(i64),
    Nil,
    Bulk(Vec<u8>),
    Array(Vec<Value>),
}

impl Value {
    pub fn text(&self) -> Option<&str> {
        if let Self::Bulk(bytes) = self { str::from_utf8(bytes).ok() } else { None }
    }
}

pub fn parse_header(input: &[u8]) -> Parsed<Header> {
    if input.first().is_some_and(|kind| !b"+-:$*".contains(kind)) {
        return Err("a reply starts with an unknown byte");
    }
    let Some(end) = input.iter().take(MAX_LINE).position(|byte| *byte == b'\n') else {
        return if input.len() < MAX_LINE { Ok(None) } else { Err("a line is too long") };
    };
    let [kind, text @ .., b'\r'] = &input[..end] else { return Err("a line does not end in CR LF") };
    let number = || str::from_utf8(text).ok().and_then(|text| text.parse::<i64>().ok()).ok_or("a number is malformed");
    let header = match kind {
        b'+' => Header::Status,
        b'-' => Header::Error(String::from_utf8_lossy(text).into_owned()),
        b':' => Header::Integer(number()?),
        _ => match number()? {
            -1 => Header::Nil,
            ..-1 => return Err("a length is negative"),
            len if *kind == b'$' => Header::Bulk(len as u64),
            len => Header::Array(len as u64),
        },
    };
    Ok(Some((header, end + 1)))
}

/// The two bytes that follow a bulk's contents.
pub fn parse_bulk_end(input: &[u8]) -> Parsed<()> {
    match input {
        [b'\r', b'\n', ..] => Ok(Some(((), 2))),
        [] | [b'\r'] => Ok(None),
        _ => Err("a value is longer than it was said to be"),
    }
}

/// It allocates for what has arrived, never for what a length promises.
pub fn parse_value(input: &[u8]) -> Parsed<Value> {
    parse_nested(input, MAX_DEPTH)
}

fn parse_nested(input: &[u8], levels: usize) -> Parsed<Value> {
    let Some((header, mut used)) = parse_header(input)? else { return Ok(None) };
    let value = match header {
        Header::Status => Value::Status,
        Header::Error(text) => Value::Error(text),
        Header::Integer(number) => Value::Integer(number),
        Header::Nil => Value::Nil,
        Header::Bulk(len) => {
            let split = usize::try_from(len).ok().and_then(|len| input[used..].split_at_checked(len));
            let Some((bytes, rest)) = split else { return Ok(None) };
            let Some(((), end)) = parse_bulk_end(rest)? else { return Ok(None) };
            used += bytes.len() + end;
            Value::Bulk(bytes.to_vec())
        }
        Header::Array(len) => {
            let (levels, mut elements) = (levels.checked_sub(1).ok_or("arrays are nested too deeply")?, Vec::new());
            for _ in 0..len {
                let Some((element, size)) = parse_nested(&input[used..], levels)? else { return Ok(None) };
                elements.push(element);
                used += size;
            }
            Value::Array(elements)
        }
    };
    Ok(Some((value, used)))
}

/// `kind` is `*` before a command's words, and `$` before a word's bytes.
pub fn write_length(out: &mut Vec<u8>, kind: u8, len: u64) {
    out.push(kind);
    let digits = out.len();
    out.extend(
        std::iter::successors(Some(len), |rest| (*rest >= 10).then(|| rest / 10)).map(|n| b'0' + (n % 10) as u8),
    );
    out[digits..].reverse();
    out.extend_from_slice(b"\r\n");
}

pub fn write_words(out: &mut Vec<u8>, words: &[&[u8]]) {
    for word in words {
        write_length(out, b'$', word.len() as u64);
        out.extend_from_slice(word);
        out.extend_from_slice(b"\r\n");
    }
}
