//! Seeded fuzzing of the frame reader.

use fastrand::Rng;

use super::*;
use crate::runtime::metrics::Gauge;

const MAX_MESSAGE: usize = 100_000;

fn reader() -> (Reader, Gauge) {
    let gauge = Gauge::new("drawn", "Bytes drawn from the budget.").unwrap();
    (Reader::new(Role::Server, MAX_MESSAGE, Budget::new(usize::MAX, &gauge)), gauge)
}

fn held(reader: &Reader) -> usize {
    let body = reader.body.iter().filter(|body| body.flags & COMMAND == 0).filter_map(|body| body.bytes.as_ref());
    reader.message.frames.iter().chain(body).map(Vec::len).sum()
}

/// Feeds `bytes` in random pieces, and checks after each that what is held is bounded and paid for.
fn feed(random: &mut Rng, mut bytes: &[u8], shed: bool) -> Result<Vec<Event>, Refusal> {
    let ((mut reader, drawn), mut events) = (reader(), Vec::new());
    while !bytes.is_empty() {
        let mut piece = take(&mut bytes, 1 + (random.usize(..20_000) >> random.u32(..16)));
        while let Some(event) = reader.read(&mut piece)? {
            events.push(event);
        }
        assert!(piece.is_empty());
        if shed && random.u8(..30) == 0 {
            reader.shed();
            assert_eq!(drawn.get(), 0);
        }
        assert!(held(&reader) <= ALLOWANCE + drawn.get() as usize);
        assert!(held(&reader) <= ALLOWANCE + MAX_MESSAGE && reader.message.frames.len() <= MAX_FRAMES);
    }
    Ok(events)
}

/// Some messages, and the bytes of a client that sends them with heartbeats between their frames.
fn conversation(random: &mut Rng) -> (Vec<Vec<Frame>>, usize, Vec<u8>) {
    let (mut messages, mut pings, mut bytes) = (Vec::new(), 0, Role::Client.hello());
    for _ in 0..random.usize(1..6) {
        let mut frames = Vec::new();
        for left in (0..random.usize(1..7)).rev() {
            let len = [0, 1, 255, 256, random.usize(..300), random.usize(..150_000)][random.usize(..6)];
            let frame = vec![random.u8(..); len];
            write_header(&mut bytes, len, left > 0);
            bytes.extend(&frame);
            frames.push(frame);
            if random.u8(..5) == 0 {
                write_command(&mut bytes, b"\x04PING\0\0context");
                pings += 1;
            }
        }
        messages.push(frames);
    }
    (messages, pings, bytes)
}

#[test]
fn a_message_is_whole_or_says_how_much_is_missing() {
    let (mut random, mut cut) = (Rng::with_seed(1), 0);
    for round in 0..1000 {
        let (shed, (sent, mut pings, bytes)) = (round % 2 == 1, conversation(&mut random));
        let mut sent = sent.into_iter();
        for event in feed(&mut random, &bytes, shed).unwrap() {
            let Event::Message(Message { frames, skipped }) = event else {
                assert_eq!(event, Event::Pong(b"\x04\x0c\x04PONGcontext".to_vec()));
                pings -= 1;
                continue;
            };
            let expected = sent.next().unwrap();
            let size = expected.concat().len();
            assert_eq!((frames.len(), frames.concat().len() + skipped), (expected.len(), size));
            assert!(frames.iter().zip(&expected).all(|(got, sent)| got == sent || got.is_empty()));
            assert!(shed || (skipped > 0) == (size > MAX_MESSAGE + ALLOWANCE));
            cut += usize::from(skipped > 0);
        }
        assert_eq!((sent.len(), pings), (0, 0));
    }
    assert!(cut > 100);
}

#[test]
fn damage_is_refused_only_in_the_handshake() {
    let (mut random, hello, mut refused) = (Rng::with_seed(2), Role::Client.hello(), 0);
    for _ in 0..5000 {
        let mut bytes = hello.clone();
        bytes.extend((0..2000).map(|_| [0, 0, 0, 1, 1, 3, 4, random.u8(..)][random.usize(..8)]));
        let at = random.usize(..2 * hello.len());
        bytes[at] = random.u8(..);
        let outcome = feed(&mut random, &bytes, true);
        assert!(outcome.is_ok() || at < hello.len());
        refused += usize::from(outcome.is_err());
    }
    assert!(refused > 500);
}
