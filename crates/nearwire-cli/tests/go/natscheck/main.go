// Uses a broker with nats.go. The argument is CREDENTIALS@HOST:PORT, and ca.pem is trusted.
package main

import (
	"errors"
	"fmt"
	"log"
	"os"
	"strings"
	"sync/atomic"
	"time"

	"github.com/nats-io/nats.go"
)

func must[T any](value T, err error) T {
	check(err == nil, err)
	return value
}

func check(holds bool, what any) {
	if !holds {
		log.Panic(what)
	}
}

func main() {
	url, trust, back := "tls://"+os.Args[1], nats.RootCAs("ca.pem"), make(chan bool, 1)
	_, err := nats.Connect(strings.Replace(url, "right", "wrong", 1), trust, nats.Timeout(time.Minute))
	check(errors.Is(err, nats.ErrAuthorization), err)
	client := must(nats.Connect(url, trust, nats.Timeout(time.Minute), nats.MaxReconnects(-1),
		nats.ReconnectWait(50*time.Millisecond), nats.ReconnectJitter(0, 0),
		nats.ReconnectHandler(func(*nats.Conn) { back <- true })))

	news := must(client.SubscribeSync("news.*"))
	must(0, client.PublishMsg(&nats.Msg{Subject: "news.a", Data: []byte("hello"), Header: nats.Header{"Kind": {"test"}}}))
	message := must(news.NextMsg(time.Minute))
	check(message.Subject == "news.a" && string(message.Data) == "hello" && message.Header.Get("Kind") == "test", message)

	var shares [2]atomic.Int32
	for member := range shares {
		share := &shares[member]
		must(client.QueueSubscribe("echo", "group", func(request *nats.Msg) {
			share.Add(1)
			must(0, request.Respond(request.Data))
		}))
	}
	for number := byte(0); number < 100; number++ {
		check(must(client.Request("echo", []byte{number}, time.Minute)).Data[0] == number, "a wrong reply")
	}
	first, second := shares[0].Load(), shares[1].Load()
	check(first+second == 100 && first > 0 && second > 0, "the group did not share")

	check(string(must(client.Request("work.up", []byte("shout"), time.Minute)).Data) == "SHOUT", "a wrong shout")
	_, err = client.Request("nobody", nil, time.Minute)
	check(errors.Is(err, nats.ErrNoResponders), err)
	_, err = must(client.JetStream()).AccountInfo()
	check(errors.Is(err, nats.ErrJetStreamNotEnabled), err)

	fmt.Println("restart")
	<-back
	must(0, client.Publish("news.b", []byte("again")))
	check(string(must(news.NextMsg(time.Minute)).Data) == "again", "the subscription was not renewed")
	fmt.Println("passed")
}
