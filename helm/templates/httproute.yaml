{{- /* Not a GRPCRoute as well, since a gateway may accept only one kind for a host name. */ -}}
{{- with .Values.httpRoute }}
{{- if .enabled }}
{{- if not .parentRefs }}
{{- fail "httpRoute.parentRefs must name a Gateway" }}
{{- end }}
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata:
  {{- include "pteron.metadata" $ | nindent 2 }}
  {{- with .annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  parentRefs:
    {{- toYaml .parentRefs | nindent 4 }}
  {{- with .hostnames }}
  hostnames:
    {{- toYaml . | nindent 4 }}
  {{- end }}
  rules:
    {{- $ports := $.Values.service.ports }}
    {{- range $prefix, $port := dict "/v1" $ports.http "/v2" $ports.http "/" $ports.grpc }}
    - matches:
        - path: {type: PathPrefix, value: {{ $prefix }}}
      backendRefs:
        - name: {{ include "pteron.fullname" $ }}
          port: {{ $port }}
      {{- with $.Values.httpRoute.timeouts }}
      timeouts:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    {{- end }}
{{- end }}
{{- end }}
