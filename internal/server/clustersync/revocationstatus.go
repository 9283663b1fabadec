package clustersync

import (
	"fmt"
	"slices"

	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/spirelet/spirelet/internal/server/cluster"
	"github.com/spirelet/spirelet/internal/server/fleet"
	"github.com/spirelet/spirelet/internal/server/fleetapi"
)

// maxCredentials keeps the status within the size of an object. The sync's log has them all.
const maxCredentials = 1500

func setOutcome(status *fleetapi.RevocationStatus, reason, message string) {
	setCondition(status, fleetapi.Complete, reason == fleetapi.Revoked, reason, message)
}

func setCondition(status *fleetapi.RevocationStatus, kind string, met bool, reason, message string) {
	condition := metav1.Condition{Type: kind, Status: metav1.ConditionFalse, Reason: reason, Message: fmt.Sprintf("%.2000s", message)}
	if met {
		condition.Status = metav1.ConditionTrue
	}
	meta.SetStatusCondition(&status.Conditions, condition)
}

func lockedOut(status fleetapi.RevocationStatus) bool {
	return meta.IsStatusConditionTrue(status.Conditions, string(fleet.StepLockedOut))
}

// noteStep reports whether the step is one that the status holds.
func noteStep(status *fleetapi.RevocationStatus, step fleet.Step) bool {
	switch step.Kind {
	case fleet.StepProgress:
		return false
	case fleet.StepWarning:
		setCondition(status, "Warning", true, "Warned", step.Message)
	case fleet.StepCredentials:
		for _, credential := range step.Credentials {
			list, name := &status.ServiceAccounts, credential.Namespace+"/"+credential.Name
			if credential.Kind == cluster.SecretKind {
				list = &status.Secrets
			}
			if known := slices.Contains(*list, name); !known && len(*list) < maxCredentials {
				*list = append(*list, name)
			} else if !known {
				setCondition(status, "ListCut", true, "TooLong", "only the sync's log has all the Secrets and service accounts")
			}
		}
	case fleet.StepLockedOut:
		// Once true it stays so, since it is what keeps a later run from revoking a readmitted machine.
		if lockedOut(*status) && step.Err != nil {
			return false
		}
		fallthrough
	default:
		if step.Err != nil {
			setCondition(status, string(step.Kind), false, "Failed", step.Message+": "+step.Err.Error())
		} else {
			setCondition(status, string(step.Kind), true, "Done", step.Message)
		}
	}
	return true
}
