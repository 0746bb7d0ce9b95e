mod shapes {
    #[inline(never)]
    pub fn spin() -> u64 {
        let mut turns = 0u64;
        while unsafe { std::ptr::read_volatile(&turns) } < 400_000_000 {
            turns += 1;
        }
        turns
    }
}

fn main() {
    println!("{}", shapes::spin());
}
