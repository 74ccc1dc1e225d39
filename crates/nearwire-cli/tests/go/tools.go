//go:build tools

// Keeps h2spec in go.mod. The tool directive would do so too, but needs a later Go than Debian 12's.
package tools

import _ "github.com/summerwind/h2spec/cmd/h2spec"
