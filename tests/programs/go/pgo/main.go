// Only a profile tells the compiler that total's shapes are squares, and that mix is worth inlining.
package main

type shape interface{ area() int }

type square struct{ side int }
type circle struct{ radius int }

func (c *circle) area() int { return 3 * c.radius * c.radius }

// The compiler counts only a sample's innermost call, so this needs samples of its own.
func (s *square) area() int {
	n := s.side
	for turn := 0; turn < 100; turn++ {
		n = n*31 + n>>3
	}
	return mix(n)
}

func mix(n int) int {
	for turn := 0; turn < 20; turn++ {
		n = n*31 + n>>3 ^ n<<5 + n>>7 ^ n<<9 + n>>11 ^ n<<13 + n>>15 ^ n<<17 + n>>19
		n = n*37 + n>>2 ^ n<<4 + n>>6 ^ n<<8 + n>>10 ^ n<<12 + n>>14 ^ n<<16 + n>>18
		n = n*41 + n>>1 ^ n<<3 + n>>5 ^ n<<7 + n>>9 ^ n<<11 + n>>13 ^ n<<15 + n>>17
	}
	return n
}

//go:noinline
func total(shapes []shape, rounds int) (sum int) {
	for round := 0; round < rounds; round++ {
		for _, each := range shapes {
			sum += each.area()
		}
	}
	return sum
}

func main() {
	println(total([]shape{&circle{1}}, 1), total([]shape{&square{2}, &square{3}}, 1000000))
}
