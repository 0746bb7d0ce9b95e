// Goroutines whose stacks grow, move between threads and panic, all under probes.
package main

import (
	"fmt"
	"runtime"
	"sync"
)

//go:noinline
func descend(depth int) int {
	var room [128]int
	if depth == 0 {
		runtime.Gosched()
		return 0
	}
	room[depth%128] = descend(depth - 1)
	return room[depth%128] + 1
}

//go:noinline
func fails(name string, code int) {
	panic(name)
}

//go:noinline
func recovers() (caught string) {
	defer func() { caught = recover().(string) }()
	fails("on purpose", 7)
	return
}

func main() {
	var group sync.WaitGroup
	depths := make([]int, 8)
	for n := range depths {
		group.Add(1)
		go func(n int) {
			defer group.Done()
			depths[n] = descend(50)
			runtime.GC()
		}(n)
	}
	group.Wait()
	fmt.Println(depths, recovers())
}
