package main

//go:noinline
func leaf(turns int) (sum int) {
	for turn := 0; turn < turns; turn++ {
		sum ^= turn
	}
	return sum
}

//go:noinline
func middle() int { return leaf(1000000) + 1 }

func main() {
	for round := 0; round < 1000; round++ {
		middle()
	}
}
