package image

import (
	"context"

	v1 "k8s.io/api/core/v1"

	"cleat/internal/kube"
)

// API is credential.Objects on a real API server. Client is nil on a node that has none.
type API struct {
	*kube.Objects
	Client *kube.Client
}

// ServiceAccount asks each time, because a node may not watch service accounts.
func (a API) ServiceAccount(ctx context.Context, namespace, name string) (*v1.ServiceAccount, error) {
	if a.Client == nil {
		return nil, kube.ErrNoServer
	}
	var account v1.ServiceAccount
	err := a.Client.Core().Get().Namespace(namespace).Resource("serviceaccounts").Name(name).Do(ctx).Into(&account)
	return &account, err
}
