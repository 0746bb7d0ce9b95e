// Draws in much of the standard library, for its deep chains of inlined calls.
use std::collections::{BTreeMap, HashMap};

fn main() {
    let turns: u64 = std::env::args().nth(1).map_or(1, |text| text.parse().unwrap());
    let mut counts: HashMap<String, u64> = HashMap::new();
    let mut by_length: BTreeMap<usize, Vec<(u64, String)>> = BTreeMap::new();
    for turn in 0..turns {
        for n in 0..10_000u64 {
            *counts.entry(format!("{:o}", n.wrapping_mul(turn + 7) % 20_011)).or_default() += 1;
        }
        by_length.clear();
        for (text, count) in &counts {
            by_length.entry(text.len()).or_default().push((*count, text.clone()));
        }
        by_length.values_mut().for_each(|words| words.sort());
    }
    println!("{:?}", by_length[&1]);
}
