// An HTTP load generator that uses the API server's HTTP client and prints each request's send time and latency.
package main

import (
	"bytes"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"flag"
	"fmt"
	"io"
	"log"
	"net/http"
	"os"
	"sync"
	"sync/atomic"
	"time"
)

// Each occurrence is replaced with a serial number, so that all requests are distinct. See bench/pods.py.
var serialPlaceholder = []byte("7777777")

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}

func main() {
	url := flag.String("url", "", "the URL to POST to")
	file := flag.String("bodies", "", "a file with one request body per line")
	ca := flag.String("ca", "", "the file with the server's CA certificate")
	token := flag.String("token", "", "a bearer token")
	expect := flag.String("expect", "", "text that every response must contain")
	connections := flag.Int("connections", 16, "the number of concurrent connections")
	count := flag.Int("count", 1000, "the total number of requests")
	first := flag.Int("first", 0, "the first serial number")
	rate := flag.Int("rate", 0, "requests per second; 0 is unthrottled")
	flag.Parse()

	bodies := bytes.Split(bytes.TrimSpace(must(os.ReadFile(*file))), []byte("\n"))
	roots := x509.NewCertPool()
	roots.AppendCertsFromPEM(must(os.ReadFile(*ca)))
	// With a custom TLS config, the transport uses HTTP/1.1, as the API server does with a Service.
	transport := &http.Transport{TLSClientConfig: &tls.Config{RootCAs: roots}, MaxIdleConnsPerHost: *connections}
	client := &http.Client{Transport: transport, Timeout: 30 * time.Second}

	samples := make([][2]int64, *count)
	send := func(n int) {
		serial := fmt.Appendf(nil, "%d", 1_000_000+(*first+n)%9_000_000)
		body := bytes.ReplaceAll(bodies[(*first+n)%len(bodies)], serialPlaceholder, serial)
		request := must(http.NewRequest("POST", *url, bytes.NewReader(body)))
		request.Header.Set("Content-Type", "application/json")
		if *token != "" {
			request.Header.Set("Authorization", "Bearer "+*token)
		}
		sentAt := time.Now()
		response := must(client.Do(request))
		responseBody := must(io.ReadAll(response.Body))
		response.Body.Close()
		samples[n] = [2]int64{sentAt.UnixMicro(), time.Since(sentAt).Microseconds()}
		if response.StatusCode > 201 || !bytes.Contains(responseBody, []byte(*expect)) {
			log.Fatalf("expected %q, but got %s: %.600s", *expect, response.Status, responseBody)
		}
	}

	var workers sync.WaitGroup
	var next atomic.Int64
	startTime := time.Now()
	for range *connections {
		workers.Add(1)
		go func() {
			defer workers.Done()
			for n := int(next.Add(1)) - 1; n < *count; n = int(next.Add(1)) - 1 {
				if *rate > 0 {
					time.Sleep(time.Until(startTime.Add(time.Duration(n) * time.Second / time.Duration(*rate))))
				}
				send(n)
			}
		}()
	}
	workers.Wait()
	json.NewEncoder(os.Stdout).Encode(samples)
}
