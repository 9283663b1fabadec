# Merges the CycloneDX documents of a package's programs into one for the package.
# It leaves out what differs between builds: the serial number, the time of the
# scan, and the hashes of the scanner itself.

# cyclonedx-gomod names a program after its module, and has its hash among the properties.
def property($name): .metadata.properties | from_entries | .["cdx:gomod:binary:" + $name];
def ref: "program:" + property("name");
def program: .metadata.component + {
  "bom-ref": ref,
  name: property("name"),
  hashes: [{alg: "SHA-256", content: property("hash:SHA-256")}],
  properties: [.metadata.properties[] | select(.name | startswith("cdx:gomod:build:"))]
};

{
  bomFormat: "CycloneDX",
  specVersion: .[0].specVersion,
  version: 1,
  metadata: {
    timestamp: (env.SOURCE_DATE_EPOCH | tonumber | todate),
    tools: [.[0].metadata.tools[] | {vendor, name, version}],
    component: {"bom-ref": $package, type: "application", name: $package, version: env.VERSION}
  },
  components: (map(program) + ([.[].components[]] | unique_by(."bom-ref"))),
  dependencies: (
    [{ref: $package, dependsOn: map(ref)}]
    + map({ref: ref, dependsOn: [.components[]."bom-ref"]})
  )
}
