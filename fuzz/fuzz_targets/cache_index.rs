//! Any use of a cache's index, with any damage to its records and lists: nothing panics or hangs, nothing is taken for
//! damage unless there is some, and after a repair all the room can be used again.
#![no_main]

use ferry_fuzz::cache::Handle;
use ferry_fuzz::cache::index::Fault;

const PAGES: u64 = 48;

libfuzzer_sys::fuzz_target!(|steps: Vec<(u8, u8, u16, u64)>| {
    let ([cache], mut pins, mut is_damaged) = (Handle::open(PAGES), Vec::new(), false);
    cache.repair();
    for (action, key, number, value) in steps.into_iter().take(64) {
        let key = format!("{:>1$}", key % 16, usize::from(key));
        let result = match action % 8 {
            0..=3 => cache.put(&key, 1 + u64::from(number) % 12, value as u32, action == 0).map(|pin| pins.extend(pin)),
            4 => cache.get(&key).map(drop),
            5 => Ok(cache.delete(&key)),
            6 => pins.pop().map_or(Ok(()), |pin| cache.change(|writer| writer.unpin(&pin.entry))),
            _ => {
                let (written, shift) = (cache.0.index.written(), action / 8 * 2);
                cache.0.index.update(written[usize::from(number) % written.len()], |old| Some(old ^ value >> shift));
                cache.0.entries_from(0).chain(cache.0.orphans().flatten().map(|entry| (key.clone(), entry))).for_each(drop);
                is_damaged = true;
                Ok(())
            }
        };
        if result == Err(Fault::Damaged) {
            assert!(is_damaged);
            cache.repair();
        }
    }
    drop(pins);
    let _ = cache.change(|_| Err::<(), _>(Fault::Damaged));
    cache.repair();
    for orphan in cache.0.orphans().flatten().collect::<Vec<_>>() {
        cache.change(|writer| writer.unpin(&orphan)).unwrap();
    }
    // Damage can make an entry look like a put of this handle's, which keeps its pages for as long as that lives.
    match cache.put("all of it", PAGES, 7, false) {
        Ok(_) => assert_eq!(cache.get("all of it"), Ok(Some(7))),
        Err(fault) => assert!(is_damaged && fault == Fault::Full),
    }
});
