package aws

import (
	"crypto/rand"
	"fmt"
	"html"
	"io"
	"net/http"
	"net/url"
	"strings"
)

// API serves STS and EC2 at one address, and tells them apart by the API version asked for.
func (c *Cloud) API() http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.Method != http.MethodPost || !strings.HasPrefix(r.Header.Get("Content-Type"), "application/x-www-form-urlencoded") {
			http.Error(w, "<UnknownOperationException/>", http.StatusNotFound)
			return
		}
		body, readErr := io.ReadAll(http.MaxBytesReader(w, r.Body, 1<<20))
		form, err := url.ParseQuery(string(body))
		if readErr != nil || err != nil {
			http.Error(w, "<MalformedQueryString/>", http.StatusNotFound)
			return
		}
		serve := c.describeInstances
		errorForm := `<Response><Errors><Error><Code>%s</Code><Message>%s</Message></Error></Errors><RequestID>%s</RequestID></Response>`
		if form.Get("Version") == "2011-06-15" {
			serve = c.getCallerIdentity
			errorForm = `<ErrorResponse xmlns="` + stsNamespace + `"><Error><Type>Sender</Type><Code>%s</Code><Message>%s</Message></Error><RequestId>%s</RequestId></ErrorResponse>`
		}
		c.mu.Lock()
		reply, failed := serve(r, body, form)
		c.mu.Unlock()
		w.Header().Set("Content-Type", "text/xml")
		if failed != nil {
			w.WriteHeader(failed.status)
			reply = fmt.Sprintf(errorForm, failed.code, html.EscapeString(failed.message), rand.Text())
		}
		fmt.Fprint(w, reply)
	})
}

const stsNamespace = "https://sts.amazonaws.com/doc/2011-06-15/"

func (c *Cloud) getCallerIdentity(r *http.Request, body []byte, form url.Values) (string, *failure) {
	if !c.sts.take() {
		return "", &failure{http.StatusBadRequest, "Throttling", "Rate exceeded"}
	}
	who, failed := c.authenticate(r, body, "sts")
	if failed != nil {
		return "", failed
	}
	if form.Get("Action") != "GetCallerIdentity" {
		return "", &failure{http.StatusBadRequest, "InvalidAction", "Could not find operation"}
	}
	return fmt.Sprintf(`<GetCallerIdentityResponse xmlns="%s">
  <GetCallerIdentityResult>
    <Arn>arn:aws:sts::%[2]s:assumed-role/%[3]s/%[4]s</Arn>
    <UserId>%[2]s:%[3]s:%[4]s</UserId>
    <Account>%[2]s</Account>
  </GetCallerIdentityResult>
  <ResponseMetadata><RequestId>%[5]s</RequestId></ResponseMetadata>
</GetCallerIdentityResponse>
`, stsNamespace, who.account, html.EscapeString(who.role), html.EscapeString(who.session), rand.Text()), nil
}
