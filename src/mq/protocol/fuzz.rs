//! Seeded fuzzing of everything that reads a peer's bytes.

use fastrand::Rng;

use super::msgpack::{self, Token};
use super::reply::{self, ErrorForm};
use super::shape::Shape;
use super::{Dialect, Id, Key, Type};
use crate::runtime::Status;

const DIALECTS: [Dialect; 2] = [Dialect::V044, Dialect::V057];
const TEXT: &str = "a string that is longer than the thirty-one bytes of the shortest form";
static BYTES: [u8; 300] = [0xc1; 300];

fn random_value(random: &mut Rng, depth: usize, out: &mut Vec<Token<'static>>) {
    let count = if random.u8(..20) == 0 { 17 } else { random.u32(..4) };
    let (token, children) = match random.u8(..if depth < 4 { 10 } else { 8 }) {
        0 => (Token::Nil, 0),
        1 => (Token::Bool(random.bool()), 0),
        2 => (Token::Int((random.u64(..) >> random.u32(..64)).into()), 0),
        3 => (Token::Int((random.i64(..) >> random.u32(..64)).into()), 0),
        4 => (Token::Float(random.f64()), 0),
        5 => (Token::Str(&TEXT[..random.usize(..TEXT.len())]), 0),
        6 => (Token::Bytes(&BYTES[..random.usize(..300)]), 0),
        7 => (Token::Ext(random.i8(0..), &BYTES[..random.usize(..300) >> random.u32(..8)]), 0),
        8 => (Token::List(count), count),
        _ => (Token::Map(count), 2 * count),
    };
    out.push(token);
    (0..children).for_each(|_| random_value(random, depth + 1, out));
}

fn random_key(random: &mut Rng, dialect: Dialect) -> (Key<'static>, Vec<u32>) {
    let new = dialect == Dialect::V057;
    let key = Key {
        model_name: &TEXT[..random.usize(..40)],
        world_size: random.i64(1..9),
        worker_id: random.bool().then(|| random.u32(..8)),
        start: random.i64(..1000),
        end: random.i64(..),
        request_id: "r1",
        cache_salt: &TEXT[..random.usize(..40)],
        request_configs: if new && random.bool() { b"\x81\xa1k\x01" } else { b"" },
        num_kv_readers: if new { random.i64(1..4) } else { 0 },
    };
    (key, (0..random.usize(..20)).map(|_| random.u32(..) >> random.u32(..32)).collect())
}

/// Appends a random value that has this shape.
fn instance(shape: &Shape, random: &mut Rng, out: &mut Vec<u8>) {
    let count = random.u32(..3);
    let (head, children): (Token, Vec<&Shape>) = match shape {
        Shape::Nil => (Token::Nil, vec![]),
        Shape::Bool => (Token::Bool(random.bool()), vec![]),
        Shape::Any | Shape::Int => (Token::Int(random.i32(..).into()), vec![]),
        Shape::Float => (Token::Float(random.f64()), vec![]),
        Shape::Str => (Token::Str(&TEXT[..random.usize(..40)]), vec![]),
        Shape::Bytes => (Token::Bytes(&BYTES[..random.usize(..9)]), vec![]),
        Shape::IpcWrapper => (Token::Ext(1, &BYTES[..random.usize(..9)]), vec![]),
        Shape::OneOf(choices) => (Token::Str(choices[random.usize(..choices.len())]), vec![]),
        Shape::OrNil(inner) => return instance(if random.bool() { inner } else { &Shape::Nil }, random, out),
        Shape::List(item) => (Token::List(count), vec![item; count as usize]),
        Shape::Tuple(items) => (Token::List(items.len() as u32), items.iter().collect()),
        Shape::Map(key, value) => (Token::Map(count), [*key, *value].repeat(count as usize)),
        Shape::CacheKey(dialect) => {
            let (key, tokens) = random_key(random, *dialect);
            return out.extend(key.write(*dialect, &tokens).unwrap());
        }
        Shape::Record(required, optional) => {
            let mut fields: Vec<_> = required.iter().chain(optional.iter().filter(|_| random.bool())).collect();
            random.shuffle(&mut fields);
            Token::Map(fields.len() as u32).write(out);
            for (name, shape) in fields {
                Token::Str(name).write(out);
                instance(shape, random, out);
            }
            return;
        }
    };
    head.write(out);
    children.into_iter().for_each(|child| instance(child, random, out));
}

fn mutate(frame: &mut Vec<u8>, random: &mut Rng) {
    for _ in 0..random.usize(1..4) {
        let at = random.usize(..=frame.len());
        match random.u8(..4) {
            0 => frame.truncate(at),
            1 => frame.insert(at, random.u8(..)),
            2 => drop(frame.splice(at..at, [random.u8(0xc4..0xe0), 0xff, 0xff, 0xff, 0xff])),
            _ => frame.iter_mut().skip(at).take(1).for_each(|byte| *byte = random.u8(..)),
        }
    }
}

fn tokens(frame: &[u8]) -> Option<Vec<Token<'_>>> {
    let mut tokens = Vec::new();
    msgpack::walk(frame, |token| tokens.push(token)).ok().map(|()| tokens)
}

#[test]
fn values_read_back_and_damaged_ones_are_refused_or_stable() {
    let mut random = Rng::with_seed(1);
    for _ in 0..10_000 {
        let mut value = Vec::new();
        random_value(&mut random, 0, &mut value);
        let mut frame = msgpack::pack(value.iter().copied());
        assert_eq!(tokens(&frame), Some(value));
        assert_eq!(tokens(&frame[..random.usize(..frame.len())]), None, "a cut value was accepted");
        mutate(&mut frame, &mut random);
        if let Some(read) = tokens(&frame) {
            let again = msgpack::pack(read);
            assert_eq!(tokens(&again).map(msgpack::pack).as_ref(), Some(&again));
        }
    }
}

#[test]
fn nesting_and_claimed_lengths_cost_nothing() {
    assert!(tokens(&[[0x91; 128].as_slice(), &[0]].concat()).is_some());
    assert!(tokens(&[[0x91; 129].as_slice(), &[0]].concat()).is_none());
    for marker in [0xc6, 0xc9, 0xdb, 0xdd, 0xdf] {
        assert!(tokens(&[marker, 0xff, 0xff, 0xff, 0xff, 0]).is_none());
    }
}

#[test]
fn keys_read_back_and_fit_only_their_own_dialect() {
    let mut random = Rng::with_seed(2);
    for _ in 0..2000 {
        for dialect in DIALECTS {
            let (key, ids) = random_key(&mut random, dialect);
            let mut frame = key.write(dialect, &ids).unwrap();
            assert_eq!(Key::read(&frame).unwrap(), (key, ids));
            for other in DIALECTS {
                assert_eq!(Shape::CacheKey(other).check(&frame).is_ok(), other == dialect);
            }
            mutate(&mut frame, &mut random);
            assert!(Key::read(&frame).is_err() || tokens(&frame).is_some());
        }
    }
}

#[test]
fn a_payload_that_passes_its_check_is_well_formed() {
    let mut random = Rng::with_seed(3);
    let operations = DIALECTS.iter().flat_map(|dialect| dialect.operations());
    for shape in operations.flat_map(|operation| operation.payloads.iter().chain([&operation.reply])) {
        for _ in 0..200 {
            let mut frame = Vec::new();
            instance(shape, &mut random, &mut frame);
            shape.check(&frame).unwrap();
            mutate(&mut frame, &mut random);
            assert!(shape.check(&frame).is_err() || tokens(&frame).is_some(), "{frame:02x?}");
        }
    }
}

#[test]
fn every_form_of_error_reads_back_and_damaged_replies_give_no_bad_value() {
    let mut random = Rng::with_seed(4);
    for dialect in DIALECTS {
        for operation in dialect.operations() {
            let kind = Type::from(operation);
            for form in [ErrorForm::Reply, ErrorForm::Trailer, ErrorForm::Aside].repeat(60) {
                let uid = u64::from(random.u32(..) >> random.u32(..32));
                let (head, error) = (msgpack::pack([Token::Int(uid.into())]), Status::Busy.error("é".repeat(500)));
                let mut frames = form.messages(&head, &kind.id.frame(), &kind, &error).remove(0);
                assert_eq!(reply::call_of(&frames), Some(uid));
                assert_eq!(reply::read(dialect, &kind, &frames).unwrap_err().status, Status::Busy);

                frames.truncate(random.usize(1..5));
                let victim = random.usize(..frames.len());
                mutate(&mut frames[victim], &mut random);
                reply::call_of(&frames);
                match reply::read(dialect, &kind, &frames) {
                    Ok(Some(value)) => operation.reply.check(value).unwrap(),
                    Ok(None) => assert!(operation.reply.allows_nil()),
                    Err(error) => assert!(reply::is_failure(error.status)),
                }
            }
        }
    }
}

#[test]
fn every_failure_value_of_the_old_dialect_has_its_reply_type() {
    for operation in Dialect::V044.operations() {
        let mut value = Vec::new();
        operation.reply.write_failure(&mut value);
        operation.reply.check(&value).unwrap();
    }
    assert_eq!(ErrorForm::choose(Dialect::V044, &Id::Number(11)), ErrorForm::Aside);
}
