package verify

// SecureBoot is what a quoted PCR 7 and the event log say of UEFI Secure Boot.
// The zero value means that the log was not read.
type SecureBoot struct {
	State SecureBootState `json:"state"`
	// Reason says why the state is unknown.
	Reason string `json:"reason,omitempty"`
}

// SecureBootState is on, off or unknown. On says nothing of whose keys are enrolled.
type SecureBootState string

// The states of Secure Boot.
const (
	SecureBootOn      SecureBootState = "on"
	SecureBootOff     SecureBootState = "off"
	SecureBootUnknown SecureBootState = "unknown"
)

func (s SecureBoot) String() string {
	switch {
	case s.State == "":
		return string(SecureBootUnknown)
	case s.Reason != "":
		return string(s.State) + ": " + s.Reason
	}
	return string(s.State)
}
