package azure

// partition is one of Azure's separate clouds.
type partition struct {
	login, api, audience string
	// signerDomain holds the names of the metadata service's certificates.
	signerDomain string
	// repositories are the folders from which their issuers may be fetched.
	repositories []string
}

const (
	microsoftRepository = "www.microsoft.com/pkiops/certs"
	digiCertRepository  = "cacerts.digicert.com"
	digiCertChina       = "cacerts.digicert.cn"
)

var partitions = map[string]partition{
	"": {
		login:        "https://login.microsoftonline.com",
		api:          "https://management.azure.com",
		audience:     "https://management.core.windows.net/",
		signerDomain: "metadata.azure.com",
		repositories: []string{microsoftRepository},
	},
	"usgovernment": {
		login:        "https://login.microsoftonline.us",
		api:          "https://management.usgovcloudapi.net",
		audience:     "https://management.core.usgovcloudapi.net/",
		signerDomain: "metadata.azure.us",
		repositories: []string{microsoftRepository, digiCertRepository},
	},
	"china": {
		login:        "https://login.chinacloudapi.cn",
		api:          "https://management.chinacloudapi.cn",
		audience:     "https://management.core.chinacloudapi.cn/",
		signerDomain: "metadata.azure.cn",
		repositories: []string{microsoftRepository, digiCertRepository, digiCertChina},
	},
}
