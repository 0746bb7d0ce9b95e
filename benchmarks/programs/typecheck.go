// Parses and type-checks a part of Go's own library, with all that it imports, over and over.
// Prints a line after each round.
package main

import (
	"fmt"
	"go/importer"
	"go/token"
	"log"
)

func main() {
	for {
		library := importer.ForCompiler(token.NewFileSet(), "source", nil)
		for _, path := range []string{"go/types", "encoding/json", "net/http", "text/template"} {
			if _, err := library.Import(path); err != nil {
				log.Fatal(err)
			}
		}
		fmt.Println()
	}
}
